import multiprocessing
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import intattn
from intattn.runtime.loading.loader import from_source
from intattn.runtime.sources.checkpoint import Checkpoint
from tests.checkpoints import BOS, VOCAB, save_llama, token_ids
from tests.platforms import needs_posix
from tests.runtime.generating import SAMPLED, opened


def digest_of(model, seed=0):
    return model.generate(token_ids(20) + token_ids(30 * seed, seed), **SAMPLED | {"seed": seed}).digest


def test_text_goes_to_ids_and_back(tiny):
    model = opened(tiny)
    assert model.encode("the é") == [BOS, 257, 32, 0xC3, 0xA9]
    assert model.decode(model.encode("the é")[1:]) == "the é" and model.decode([]) == ""
    with pytest.raises(ValueError, match="out of range"):
        model.decode([VOCAB])


def test_threads_share_a_model(tiny):
    model = intattn.load(tiny, threads=2)  # new, so that its pools grow while others run
    with ThreadPoolExecutor(4) as pool:
        digests = list(pool.map(digest_of, [model] * 12, range(12)))
    assert digests == [digest_of(opened(tiny), seed) for seed in range(12)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@needs_posix("fork")
def test_a_child_forked_while_another_thread_generates_gives_the_same(tiny):
    model, context, done = opened(tiny, threads=2), multiprocessing.get_context("fork"), threading.Event()
    expected, results = digest_of(model), context.Queue()

    def keep_busy():
        while not done.is_set():
            model.logits(token_ids(300))

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for _ in range(5):
                child = context.Process(target=lambda: results.put(digest_of(model)), daemon=True)
                child.start()
                assert results.get(timeout=60) == expected
                child.join()
        finally:
            done.set()
        busy.result()


def test_a_model_pickles_by_reference_into_a_process_pool(tiny):
    model = opened(tiny, threads=1)
    assert len(pickle.dumps(model)) < 1000
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.name, copy.digest, copy.tier, copy.threads) == (model.name, model.digest, model.tier, 1)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map_async(model.generate, ["a", "b"]).get(120) == [model.generate("a"), model.generate("b")]


def test_a_pickle_needs_its_file(tiny, tmp_path):
    with pytest.raises(TypeError, match="made in memory"):
        pickle.dumps(from_source(Checkpoint.open(tiny), name="made"))
    path = shutil.copy(opened(tiny)._identity.source, tmp_path / "model.safetensors")
    data = pickle.dumps(intattn.load(path))
    shutil.copy(intattn.load(save_llama(tmp_path / "other", seed=1))._identity.source, path)
    with pytest.raises(ValueError, match="no longer holds"):
        pickle.loads(data)
