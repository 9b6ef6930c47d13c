"""The arithmetic behind `tune_matrix_share`, against torch's own count."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.matrix_speed import model_flops
from cxr_vlm.model.language_model import logits_of
from cxr_vlm.model.packing import pack
from tests.model.small import small_vlm, some_patches, some_samples


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["all-linear"]])
def test_a_step_is_credited_with_the_products_that_it_computes_and_no_more(targets):
    vlm = small_vlm({"model.quantization": "none", "lora.targets": targets}, attention="eager")
    batch = pack(*some_samples(vlm.prompter))
    embedded = vlm.embed(batch, some_patches()).detach().requires_grad_()
    with FlopCounterMode(display=False) as counter:
        logits = logits_of(vlm.language_model, embedded, batch.positions, batch.visible, batch.predicting.unique())
        logits.sum().backward()

    counted = {str(name): flops for name, flops in counter.get_flop_counts()["Global"].items()}
    places = torch.arange(batch.size)
    share_seen = batch.visible.sees(places[:, None], places).double().mean().item()
    needed = counted["aten.mm"] + counted["aten.addmm"] + counted["aten.bmm"] * share_seen
    assert model_flops(vlm.language_model, batch) == pytest.approx(needed, rel=1e-4)
