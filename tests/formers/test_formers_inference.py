"""The table of model types and `infer_param_infos` must agree. They share no knowledge."""

from unittest import mock

import pytest
from families import FAMILIES, build
from helpers import no_notices
from inference_models import blocks_of

from paddle_muon import infer_param_infos
from paddle_muon.params.model_types import MODEL_TYPES


@no_notices("fuses several")
@pytest.mark.parametrize("family", FAMILIES)
def test_inference_agrees_with_the_table(family):
    model, forward = build(family)
    with mock.patch.dict(MODEL_TYPES, clear=True):
        infos = infer_param_infos(model, forward)
        inferred = {mode: blocks_of(model, infos, mode) for mode in ("qkv_sep", "per_head")}
    assert infos.unknown == {}
    for mode, got in inferred.items():
        known = blocks_of(model, mode=mode)
        differing = [name for name in known if got[name] != known[name]]
        # A tower alone ends in the projection into the language model, which is then an output head.
        assert [name for name in differing if not ("vision" in family and name.startswith("merger"))] == [], infos
    assert max(len(blocks) for blocks in known.values() if blocks != "adamw") >= 4


def test_every_known_type_is_among_them():
    tested = {family.split()[0] for family in FAMILIES} | {"gemma3", "gemma3_text"}
    assert {name for name in MODEL_TYPES if not name.startswith(tuple(tested))} == set()
