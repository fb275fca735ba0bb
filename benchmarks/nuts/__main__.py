"""Time one peer on one workload. SIGALRM ends the process if sampling exceeds the timeout."""

import importlib
import pickle
import signal
import sys
from pathlib import Path
from time import perf_counter


def main():
    peer, name, timeout, exchange_path = sys.argv[1:]
    args = pickle.loads(Path(exchange_path).read_bytes())
    module = importlib.import_module(f"{__package__}.{peer.lower()}_sampler")
    run_chains, extract_draws = module.compile_sampler(name, args)
    signal.setitimer(signal.ITIMER_REAL, float(timeout))
    start = perf_counter()
    result = run_chains()
    seconds = perf_counter() - start
    signal.setitimer(signal.ITIMER_REAL, 0)
    Path(exchange_path).write_bytes(pickle.dumps((seconds, extract_draws(result))))


if __name__ == "__main__":
    main()
