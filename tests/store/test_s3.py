"""A store on a real S3-compatible server, SeaweedFS, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time

import numpy as np
import pytest
from pyarrow import fs

import distbp


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [opened.getsockname()[1] for opened in sockets]
    for opened in sockets:
        opened.close()
    return ports


@pytest.fixture
def address(tmp_path):
    """address(key) in a new bucket. Credentials and region are explicit: nothing is looked up."""
    if not (weed := shutil.which("weed")):
        pytest.skip("SeaweedFS's weed is not on the PATH")
    keys = {"accessKey": "tester", "secretKey": "password"}
    user = {"name": "tester", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [
        f"-{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    words = [
        weed,
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={tmp_path}",
        "-master.telemetry=false",
    ]
    words += [
        "-s3.config=s3.json",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=50",
        "-s3.port.iceberg=0",
        *map("{}={}".format, names, ports),
    ]
    with (
        open(tmp_path / "log", "w") as log,
        subprocess.Popen(words, cwd=tmp_path, stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if server.poll() is not None or probe.connect_ex(("127.0.0.1", ports[0])) == 0:
                        break
                time.sleep(0.2)
            assert server.poll() is None, (tmp_path / "log").read_text()[-2000:]
            query = f"?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{ports[0]}"
            fs.FileSystem.from_uri(
                f"s3://tester:password@graphs{query}&allow_bucket_creation=true"
            )[0].create_dir("graphs")
            yield lambda key: f"s3://tester:password@graphs/{key}{query}"
        finally:
            server.kill()


@pytest.mark.slow
def test_a_store_round_trips_through_s3(address):
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    graph = distbp.generate.grid((40, 40))
    with distbp.store.ModelWriter(address("model")) as writer:
        writer.add_graph(graph)
    distbp.store.partition(address("model"), 3, address("store"))
    saving = {
        "checkpoint": address("checkpoints"),
        "checkpoint_interval": 1e-6,
        "schedule": "synchronous",
    }
    result = distbp.marginals(distbp.read(address("store")), out=address("result"), **saving)
    table = result.dataset().to_table().sort_by("variable")
    np.testing.assert_allclose(
        table["probabilities"].to_pylist(), distbp.marginals(graph).beliefs[:], atol=1e-5
    )
