import pytest
import transformers
from tokenizers import Tokenizer
from tokenizers.models import BPE

from ut import models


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
