"""What the command's processes run. The command itself imports no TensorFlow."""

import faulthandler
import gc
import logging
import time

_PATIENCE = 600  # seconds for a case, after which its process ends


def _is_error(record):
    return record.levelno >= logging.ERROR  # it warns of retracing, which is the point here


def check(seed):
    gc.disable()  # each collection would walk through the millions of objects that TensorFlow keeps
    logging.getLogger("tensorflow").addFilter(_is_error)
    from tests.differential import case

    faulthandler.dump_traceback_later(_PATIENCE, exit=True)
    start = time.process_time()
    result = case.check(seed)
    gc.collect()
    gc.freeze()
    return result | {"seconds": time.process_time() - start}


def described(result):
    seed = result["seed"]
    return (
        f"Seed {seed}: {result['verdict']}\n{result['report']}\nTo repeat: python -m tests.differential --seeds {seed}"
    )
