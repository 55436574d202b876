import json

import numpy as np
import pytest

from tests import corpus

ACCURATE = {"Alchemy_11": 0.002, "ObjectDetection_74": 0.002, "Promedus_24": 0.005, "DBN_14": 1e-5}


@pytest.mark.slow
@pytest.mark.parametrize("placement", [[], ["--shards", 4]])
def test_loopy_bp_on_every_uai_model(data, command, tmp_path, placement):
    out = tmp_path / "out.MAR"
    for model, evidence, _ in corpus.models(data):
        options = ["--method=loopy", "--max-iterations=400", "--json", "--out", out]
        status, printed, errors = command("solve", model, *evidence, *placement, *options)
        assert status in (0, 3), errors
        fields = json.loads(printed)
        assert fields["converged"] == (status == 0), model
        assert fields["converged"] == (
            fields["residual"] is not None and fields["residual"] <= 1e-5
        )
        assert np.isfinite(corpus.numbers(out)).all(), model
        assert np.isfinite(fields["log_z"]), model
        if model.stem in ACCURATE and not placement:
            published = corpus.numbers(model.with_suffix(".uai.MAR"))
            np.testing.assert_allclose(corpus.numbers(out), published, atol=ACCURATE[model.stem])
