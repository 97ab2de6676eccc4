"""`--data` is read as its suffix says, and no value changes on the way."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

import mm_fsdp_ops as mm
from ut.commands import assert_refused
from ut.examples.conftest import example

read_documents = example("corpus.py")["read_documents"]
RECORDS = [{"id": 1, "text": "One fish, two fish."}, {"id": 2, "text": "Red fish."}]
JSONL = "\n".join(map(json.dumps, RECORDS))
SUFFIXES = ".jsonl", ".JSON", ".csv", ".tsv", ".parquet"


def write(path, records):
    """As Windows saves it."""
    if path.suffix == ".parquet":
        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    with path.open("w", encoding="utf-8-sig", newline="\r\n") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(record) + "\n\n" for record in records)
        elif path.suffix == ".JSON":
            json.dump(records, file, indent=1)
        else:
            table = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t", lineterminator="\n")
            table.writerow(records[0])
            for record in records:
                table.writerow(cell if isinstance(cell, str) else json.dumps(cell) for cell in record.values())


def saved(path, text):
    """Yields once for a clean file, and once for the same as Windows saves it."""
    for encoding, newline, gap in ("utf-8", "\n", ""), ("utf-8-sig", "\r\n", "\n \n"):
        path.write_text(gap + text + gap, encoding=encoding, newline=newline)
        yield path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_texts_stay_as_they_are(tmp_path, suffix):
    path = tmp_path / f"data[1]{suffix}"
    for texts in (
        ["007", "1.50"],
        ["2024-01-01"],
        ["None", "NA", "true", ' "caf\xe9",\tone\n\ntwo\u2028', "long" * 2**16],
    ):
        write(path, [{"text": text, "id": 1} for text in texts])
        assert read_documents(path) == texts


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_tool_calls_stay_as_they_are(tmp_path, suffix):
    def turns(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return [{"role": "user", "content": "12"}, {"role": "assistant", "content": "true", "tool_calls": [call]}]

    expected = [turns({"step": 1e-12}), turns({"day": "2024-01-01", "count": 2})]
    write(path := tmp_path / f"data{suffix}", [{"messages": messages} for messages in expected])
    assert json.dumps([x.messages for x in read_documents(path)], sort_keys=True) == json.dumps(
        expected, sort_keys=True
    )


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("data.txt", JSONL, "ends in .jsonl"),
        ("data", f"# Fish\n{JSONL}", "ends in .jsonl"),
        ("data.json.bak", json.dumps(RECORDS, indent=1), "ends in .jsonl"),
        ("data.xml", "<text>Red fish.</text>", "ends in .jsonl"),
        ("data.json", json.dumps(RECORDS, indent=1)[:-9], r"line \d+: .* in one array"),
        ("data.csv", "id;text\n1;Red fish.", "'id;text'.* commas"),
        ("data.csv", "id,text\n1,One fish, two fish.", "put quotes"),
        ("data.csv", 'id,text\n1,"Red" fish.', "put quotes"),
        ("data.csv", 'id,text\n1,Red fish.\n2,"Cut\n3,Blue', "put quotes"),
        ("data.csv", "text,id\nOne fish\ntwo fish,1", "row 2 has too few cells"),
        ("data.csv", "text,text\na,b", "two columns"),
        ("data.csv", "id,text", "has no text"),
        ("data.parquet", JSONL, "as Parquet"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, text, cause):
    for path in saved(tmp_path / name, text):
        with pytest.raises(mm.InputError, match=cause):
            read_documents(path)


@pytest.mark.parametrize(
    "documents",
    [
        ["Hello, world.", "Goodbye, world."],
        ["[1] A reference; see below.", "[2] Another; see above."],
        ['"Who is there?" she asked.', '"Nobody."'],
        ["\tAn indented line.\n\tAnd another.", "\tA third."],
        ["It cost 1,000 pounds."],
        ["{{Infobox}} A page.", "Its text."],
        ["int a;\nint b;", "return f(a,b);"],
    ],
    ids=lambda documents: documents[0][:12],
)
def test_prose_that_resembles_them_is_text(tmp_path, documents):
    for path in saved(tmp_path / "data.txt", "\n\n".join(["", *documents])):
        assert [x.strip() for x in read_documents(path)] == [x.strip() for x in documents]


def test_spaces_after_the_commas_of_a_table(tmp_path):
    (tmp_path / "data.csv").write_text('id, text\n1, "Red fish."\n')
    assert read_documents(tmp_path / "data.csv") == ["Red fish."]


def test_the_remedy_works(finetune, tmp_path):
    (tmp_path / "data.txt").write_text(JSONL)
    assert_refused(finetune(), "--as-text")
    assert finetune("--as-text", "--steps", 1).status == 0
