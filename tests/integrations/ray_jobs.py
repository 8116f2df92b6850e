"""The driver that test_ray_cluster.py runs. It has a process of its own, since Ray reads its settings on import."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet
import ray
from ray._common.usage import usage_lib

import intattn.integrations.ray as stages

import psutil  # isort: skip (Ray brings it)


def start():
    """Refuses a release of Ray that the test's settings would no longer keep to this machine."""
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER and not usage_lib.usage_stats_enabled()
    with mock.patch.object(usage_lib, "get_cloud_from_metadata_requests") as probe:
        usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    assert not probe.called
    no_tpu = {"TPU": 0}  # one that is found is looked up in the cloud's metadata
    ray.init("local", num_cpus=5, num_gpus=0, resources=no_tpu, include_dashboard=False, object_store_memory=200 << 20)
    ray.data.DataContext.get_current().enable_progress_bars = False


def listeners(driver):
    """The addresses on which the driver and all that it started take connections or datagrams."""
    root = psutil.Process(driver)
    pids = {driver, *(process.pid for process in root.children(recursive=True))}
    sockets = [found for found in psutil.net_connections() if found.pid in pids]
    return [(found.pid, found.laddr.ip) for found in sockets if found.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)]


class Watched:
    """Several stages in one worker, which notes what it does. With `kill`, one dies with its second batch half done."""

    def __init__(self, plan, notes, workers, driver, kill):
        self.stages = [getattr(stages, kind)(**arguments) for kind, arguments in plan]
        self.notes, self.workers, self.driver, self.kill, self.batches = notes, workers, driver, kill, 0

    def note(self, **facts):
        with open(self.notes / f"{os.getpid()}.jsonl", "a") as file:
            print(json.dumps({"pid": os.getpid(), **facts}), file=file)

    def __call__(self, batch):
        ids, self.batches = batch["id"].to_pylist(), self.batches + 1
        self.note(began=ids, threads=self.stages[0]._model.threads, listeners=listeners(self.driver))
        while len(list(self.notes.glob("*.jsonl"))) < self.workers:  # else the first to start could do all the work
            time.sleep(0.05)
        for stage in self.stages:
            batch = stage(batch)
            if self.kill and self.batches == 2 and self.is_first_to_ask():
                os.kill(os.getpid(), signal.SIGKILL)
        self.note(ended=ids)
        return batch

    def is_first_to_ask(self):
        try:
            os.symlink(str(os.getpid()), self.notes / "killed")
        except FileExistsError:
            return False
        return True


def mapped(data, kind, arguments, workers, **options):
    pool = ray.data.ActorPoolStrategy(size=workers)
    return data.map_batches(kind, fn_constructor_kwargs=arguments, batch_format="pyarrow", compute=pool, **options)


def run(folder):
    plan, table = json.loads((folder / "plan.json").read_text()), pa.parquet.read_table(folder / "in.parquet")
    blocks = [table.slice(0, 0), *(table.slice(first, 4) for first in range(0, len(table), 4))]
    source = ray.data.from_blocks(blocks)
    generated = mapped(source, stages.Generate, plan[0][1], 1)  # only one by itself, since a process costs seconds
    for name, data, steps, workers, options in (
        ("one", generated, plan[1:], 1, {}),
        ("two", source, plan, 2, {"batch_size": 3, "num_cpus": 2}),
        ("killed", source, plan, 2, {"batch_size": 2}),
    ):
        (notes := folder / f"{name}-notes").mkdir()
        arguments = {"plan": steps, "notes": notes, "workers": workers, "driver": os.getpid(), "kill": name == "killed"}
        mapped(data, Watched, arguments, workers, **options).write_parquet(folder / name, concurrency=1)

    try:
        mapped(source, stages.Generate, plan[0][1] | {"digest": "0" * 64}, 1).materialize()
    except ray.exceptions.RayError as error:
        (folder / "refusal.txt").write_text(str(error))


if __name__ == "__main__":
    start()
    try:
        run(Path(sys.argv[1]))
    finally:
        ray.shutdown()
