import runpy
import sys

import pytest
import transformers
from tokenizers import Tokenizer
from tokenizers.models import BPE

from ut import models
from ut.commands import EXAMPLES, run

TEXT = (
    "One fish, two fish.\nRed fish.\n\nA second document, which is a good deal longer than the first one.\n\nThird.\n"
)


def example(name):
    """The names in a file of the examples, which may import the files beside it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(EXAMPLES), *sys.path])
        return runpy.run_path(str(EXAMPLES / name))


def save_with_tokenizer(model, folder):
    """One token for each of 85 characters."""
    model.save_pretrained(folder)
    characters = Tokenizer(
        BPE({"<unk>": 0, "<eos>": 1} | {chr(38 + i): 2 + i for i in range(85)}, [], unk_token="<unk>")
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<eos>").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return save_with_tokenizer(
        models.build("llama", "eager", tie_word_embeddings=True), tmp_path_factory.mktemp("model")
    )


@pytest.fixture
def finetune(small_model, tmp_path):
    (tmp_path / "data.txt").write_text(TEXT)

    def call(*arguments, **options):
        common = "--model", small_model, "--data", "data.txt", "--tokens", 32, "--lr", 3e-3, "--steps", 6, "--ranks", 1
        return run("finetune.py", *common, *arguments, folder=tmp_path, **options)

    return call
