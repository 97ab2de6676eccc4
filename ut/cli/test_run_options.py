"""`run` hands its options to the patch."""

import pytest

from ut.commands import command

SCRIPT = """
import torch, mm_fsdp_ops as mm
try:
    mm.flash_attention_forward(None, *[torch.ones(1, 1, 4, 8)] * 3, None, softcap=1.0)
except mm.UnsupportedError as error:
    print(error)
else:
    print("took the fallback")
"""


@pytest.mark.parametrize(
    ("flags", "printed"), [([], "took the fallback"), (["--strict"], "npu_fusion_attention does not support softcap")]
)
def test_strict_refuses_what_the_chosen_backend_lacks(tmp_path, flags, printed):
    (tmp_path / "train.py").write_text(SCRIPT)
    outcome = command("run", "--backend", "npu-emulated", *flags, "train.py", folder=tmp_path)
    assert outcome.status == 0
    assert printed in outcome.out


LOADING = """
import torch, transformers
config = transformers.LlamaConfig(vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
model = transformers.AutoModelForCausalLM.from_pretrained("model").train()
print("logits:", type(model(ids := torch.arange(5)[None], labels=ids).logits).__name__)
"""


@pytest.mark.parametrize(("flags", "logits"), [([], "Tensor"), (["--fuse"], "NoneType")])
def test_fuse_reaches_the_models_that_a_script_loads(tmp_path, flags, logits):
    (tmp_path / "train.py").write_text(LOADING)
    outcome = command("run", *flags, "train.py", folder=tmp_path)
    assert f"logits: {logits}" in outcome.out
    assert outcome.err.count("LlamaRMSNorm") == 2 * len(flags)
