"""Killed writers, full disks, shared buffers, threads and `fork`.

Each runs in a process of its own, so that a crash or a hang fails one test.
"""

import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import gradwire as gw

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and fork")

PRELUDE = """
import errno, os, resource, signal, sys, threading
import numpy as np
import gradwire as gw

values = np.random.default_rng(0).laplace(size=(1200, 1000)).astype(np.float32)
"""


def run(script, *arguments):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def passes(script, *arguments):
    done = run(script, *arguments)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "update.gw"
    gw.save(path, {"old": np.arange(100.0)})
    return path, path.read_bytes()


def test_save_killed_midway_leaves_the_old_file(saved):
    path, old = saved
    script = """
        from gradwire.write.sinks import Sink

        def write(self, data, write=Sink.write):
            write(self, data)
            if len(data) > 100_000:
                os.kill(os.getpid(), signal.SIGKILL)

        Sink.write = write
        gw.save(sys.argv[1], {"a": values, "b": values})
    """
    assert run(script, path).returncode == -signal.SIGKILL
    assert path.read_bytes() == old
    (unfinished,) = set(path.parent.iterdir()) - {path}
    with pytest.raises(gw.TruncatedError):
        gw.load(unfinished)


def test_save_on_a_full_disk_leaves_the_old_file_and_no_other(saved):
    path, old = saved
    script = """
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        for room in 0, 100_000, len(gw.encode(values)) - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, hard))
            try:
                gw.save(sys.argv[1], values)
            except OSError as error:
                assert error.errno == errno.EFBIG
            else:
                sys.exit(f"saved in {room} bytes")
    """
    passes(script, path)
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


def test_a_buffer_that_changes_during_a_decode():
    passes("""
        import random
        from gradwire.format.parser import Parser

        codecs = "lossless", "topk(ratio=0.1) + affine(bits=4)", "sign", "budget(bits=1)"
        read_all, checked, stop = Parser.read_all, threading.Event(), threading.Event()

        # Changes that began sooner would only fail a checksum, and never reach a kernel.
        def read_and_tell(self, data):
            tensors = read_all(self, data)
            checked.set()
            return tensors

        def scribble(data, seed):
            rng = random.Random(seed)
            checked.wait()
            while not stop.is_set():
                data[rng.randrange(len(data))] = rng.randrange(256)

        messages = [gw.encode(values[:300], codec) for codec in codecs]
        Parser.read_all = read_and_tell
        sys.setswitchinterval(1e-5)
        for seed in range(120):
            data = bytearray(messages[seed % len(messages)])
            checked.clear(), stop.clear()
            thread = threading.Thread(target=scribble, args=(data, seed), daemon=True)
            thread.start()
            try:
                assert gw.decode(data, dense=seed % 3 > 0, threads=2).shape == (300, 1000)
            except gw.DecodeError:
                pass
            stop.set()
            thread.join()
    """)


def test_many_threads_decode_at_once():
    passes("""
        from concurrent.futures import ThreadPoolExecutor

        messages = [gw.encode(values, codec) for codec in ("lossless", "affine(bits=4)", "sign")]
        expected = [gw.decode(data, threads=1).tobytes() for data in messages]

        def same(n):
            return gw.decode(messages[n % 3], threads=1 + n % 4).tobytes() == expected[n % 3]

        with ThreadPoolExecutor(16) as pool:
            assert all(pool.map(same, range(64)))
    """)


def test_decoding_after_a_fork_while_the_pool_is_busy():
    passes("""
        data = gw.encode(values, "affine(bits=4)", threads=2)
        assert gw.inspect(data).tensors[0].layers[0].segments > 1
        expected, stop = gw.decode(data, threads=2).tobytes(), threading.Event()

        def keep_busy():
            while not stop.is_set():
                gw.decode(data, threads=2)

        thread = threading.Thread(target=keep_busy, daemon=True)
        thread.start()
        for _ in range(8):
            if not (child := os.fork()):
                signal.alarm(100)
                os._exit(gw.decode(data, threads=2).tobytes() != expected)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        thread.join()
    """)
