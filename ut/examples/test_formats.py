"""`--data` goes by what a file holds, whatever its name."""

import json

import pytest

import mm_fsdp_ops as mm
from ut.commands import assert_refused
from ut.examples.conftest import example

read_documents = example("corpus.py")["read_documents"]
RECORDS = [{"id": 1, "text": "One fish, two fish."}, {"id": 2, "text": "Red fish."}]
JSONL = "\n".join(map(json.dumps, RECORDS))
OTHER_FORMATS = {
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=1),
    "cut array": json.dumps(RECORDS, indent=1)[:-9],
    "array of strings": json.dumps(["One fish.", "Red fish."], indent=1),
    "indented objects": "\n".join(json.dumps(x, indent=1) for x in RECORDS),
    "JSONL under a title": f"# Fish\n{JSONL}",
    "JSONL in a fence": f"```\n{JSONL}\n```",
    "a header alone": "id,text",
    "Python's repr": "\n".join(map(repr, RECORDS)),
    "token ids": "[1, 2]\n[3, 4]",
    "strings": '"One fish."\n"Red fish."',
    "CSV": 'id,body\n1,"One fish,\n\ntwo fish."\n2,Red fish.',
    "CSV with spaces": "id, text\n1, One fish\n2, Red fish",
    "CSV under a title": "Fish\n\nid,body\n1,One fish\n2,Red fish",
    "one column": "text\nOne fish.\nRed fish.",
    "semicolons": "1;One fish, two fish.\n2;Red fish.",
    "TSV": "One fish, two fish.\tgood\nRed fish.\tbad",
    "XML": '<?xml version="1.0"?>\n<text>One fish.</text>',
}


def saved(path, text):
    """Yields once for a clean file, and once for the same as Windows saves it."""
    for encoding, newline, gap in ("utf-8", "\n", ""), ("utf-8-sig", "\r\n", "\n \n"):
        path.write_text(gap + text + gap, encoding=encoding, newline=newline)
        yield path


@pytest.mark.parametrize("name", ["data.txt", "data", "data.csv", "data.jsonl.bak"])
def test_jsonl_is_read_under_any_name(tmp_path, name):
    for path in saved(tmp_path / name, JSONL):
        assert read_documents(path) == [x["text"] for x in RECORDS]


@pytest.mark.parametrize("kind", OTHER_FORMATS)
def test_other_formats_are_refused(tmp_path, kind):
    for path in saved(tmp_path / "data.txt", OTHER_FORMATS[kind]):
        with pytest.raises(mm.InputError, match="Convert it to JSONL"):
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


def test_the_remedy_works(finetune, tmp_path):
    (tmp_path / "data.csv").write_text("sentence\nOne fish.\nRed fish.\n")
    assert_refused(finetune("--data", "data.csv"), "--as-text")
    assert finetune("--data", "data.csv", "--as-text", "--steps", 1).status == 0
