"""The core count under a container's quota and inside a Ray task."""

import math

import pytest

from distbp.runtime import cpus

V1 = {"cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("group", "root", "kind", "files", "expected"),
    [
        ("0::/", "/", "cgroup2 cgroup2 rw", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", "/", "cgroup2 cgroup2 rw", {"cpu.max": "max 100000\n"}, math.inf),
        (
            "0::/pod/app",
            "/",
            "cgroup2 cgroup2 rw",
            {"pod/cpu.max": "200000 100000\n", "pod/app/cpu.max": "400000 100000\n"},
            2,
        ),
        (
            "3:cpu,cpuacct:/docker/abc",
            "/docker/abc",
            "cgroup cgroup rw,cpu,cpuacct",
            V1 | {"cpu.cfs_quota_us": "50000\n"},
            0.5,
        ),
        ("3:cpu:/", "/", "cgroup cgroup rw,cpu", V1 | {"cpu.cfs_quota_us": "-1\n"}, math.inf),
    ],
)
def test_the_quota_of_control_groups(tmp_path, group, root, kind, files, expected):
    mounts = f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 {root} {tmp_path} rw shared:4 - {kind}\n"
    for name, text in (files | {"cgroup": f"{group}\n", "mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus.cgroup_quota(tmp_path) == expected


def test_a_part_of_a_core_is_one_thread(monkeypatch):
    monkeypatch.setattr(cpus, "cgroup_quota", lambda: 0.5)
    assert cpus.cores() == 1


@pytest.mark.slow
def test_tasks_and_actors_keep_to_their_cpus():
    import ray

    from distbp.runtime.cpus import in_parallel
    from distbp.runtime.ray.tasks import Tasks

    def count():
        return in_parallel(lambda _: cpus.cores(), [0, 1], threads=2)

    class Actor:
        def cores(self):
            return cpus.cores()

    everything = cpus.cores()
    assert Tasks(None, None).map(count, [()]) == [[1, 1]]
    assert ray.get(ray.remote(num_cpus=everything)(count).remote()) == [everything] * 2
    actor = ray.remote(num_cpus=1)(Actor).remote()
    assert ray.get(actor.cores.remote()) == 1
    assert cpus.cores() == everything
