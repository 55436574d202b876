import importlib.resources
import json
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.specifiers import SpecifierSet

from distbp.runtime.ray.internals import TESTED

FOLDER = Path(__file__).parents[2] / "cluster_configs"


@pytest.mark.parametrize("name", ["aws", "gcp", "hosts"])
def test_launcher_files_fit_the_schema_and_are_private(name):
    text = (FOLDER / f"{name}.yaml").read_text()
    config = yaml.safe_load(text)
    schema = importlib.resources.files("ray") / "autoscaler" / "ray-schema.json"
    jsonschema.validate(config, json.loads(schema.read_text()))
    starts = config["head_start_ray_commands"] + config["worker_start_ray_commands"]
    assert [c.startswith("RAY_AUTH_MODE=token") for c in starts if "ray start" in c] == [True] * 2
    # A node that joins later must get the head's version of Ray.
    assert re.search(r"ray\[default\]==([\d.]+)", text)[1] in SpecifierSet(TESTED)
    assert "0.0.0.0" not in text
    assert name == "hosts" or config["provider"]["use_internal_ips"]


def test_the_kubernetes_job_has_a_token_and_the_slurm_script_parses():
    job = yaml.safe_load((FOLDER / "rayjob.yaml").read_text())
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert subprocess.run(["bash", "-n", FOLDER / "slurm.sh"]).returncode == 0
