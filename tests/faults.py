"""A plugin that makes workers misbehave on request."""

import os
import sys
import time
from pathlib import Path

from minidist import register_layer_hook, register_logits_processor
from minidist.kv.pool import KVPool
from minidist.model.decoder import Layer
from minidist.parallel.groups import Rendezvous
from minidist.parallel.transfer import Transfers
from minidist.worker.reload import Reloader

register_logits_processor("crash", lambda *_: os._exit(9))
register_logits_processor("raise", lambda *_: 1 / 0)
register_logits_processor("script", lambda logits, prompt, output, ids: logits[ids[len(output)]].add_(1e4))
register_layer_hook("raise", lambda hidden, layer, positions, at: 1 / 0 if layer == at else None)
register_layer_hook("misshapen", lambda hidden, *_: hidden[:, :3])
register_layer_hook("out-of-range", lambda hidden, layer, positions, _: hidden[positions + 10**6])
register_layer_hook("overflow", lambda hidden, *_: hidden.fill_(float("nan")))


def steer(hidden, layer, positions, argument):
    """Its push depends on the position, so that wrong positions show."""
    if layer == argument["layer"]:
        return hidden + hidden.new_tensor(argument["vector"]) * (positions % 3)[:, None]


register_layer_hook("steer", steer)


def script_or_raise(logits, prompt, output, ids):
    assert output == ids[: len(output)]
    logits[ids[len(output)]] += 1e4


register_logits_processor("script-or-raise", script_or_raise)

# A worker obeys files in the folder that FAULTS names. The driver, which runs no layers, is left alone.
if sys.argv[0].endswith("process.py") and "FAULTS" in os.environ:
    folder, run_layer = Path(os.environ["FAULTS"]), Layer.__call__
    if (folder / "refuse-to-start").exists():
        raise ImportError("the disk is on fire")
    try:
        (folder / "one-slow-start").unlink()
        time.sleep(8)
    except FileNotFoundError:
        pass

    def faulty_layer(*arguments):
        while (folder / f"stuck-{os.getpid()}").exists():
            time.sleep(0.1)
        if (folder / "slow").exists():
            time.sleep(1)
        if (folder / "broken").exists():
            raise RuntimeError("no kernel for this dtype")
        return run_layer(*arguments)

    def once_faulty(method, fault):
        def run(*arguments):
            try:
                (folder / fault).unlink()
            except FileNotFoundError:
                return method(*arguments)
            time.sleep(0.3)  # Until the next transfer is queued behind this one.
            raise OSError("dropped")

        return run

    def load_or_die(*arguments):
        if (folder / f"die-loading-{os.getpid()}").exists():
            time.sleep(0.5)  # Until the others have loaded.
            os._exit(9)
        return load(*arguments)

    def connect_or_die(*arguments, **named):
        if (folder / f"die-connecting-{os.getpid()}").exists():
            time.sleep(0.3)  # Until its peer is waiting for it.
            os._exit(9)
        return connect(*arguments, **named)

    connect, Rendezvous.gloo = Rendezvous.gloo, connect_or_die
    load, Reloader.load = Reloader.load, load_or_die
    Layer.__call__ = faulty_layer
    KVPool.read = once_faulty(KVPool.read, "drop-one-send")
    Transfers._receive = once_faulty(Transfers._receive, "drop-one-receive")
