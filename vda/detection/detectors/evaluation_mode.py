"""Evaluation mode for a network that several threads run at once."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_lock = threading.RLock()  # reentrant, since garbage collection may close a suspended generator
# Both are keyed by the id of a network, and have entries only while it is in use.
_user_counts: Counter[int] = Counter()
_switched_modules: dict[int, list[nn.Module]] = defaultdict(list)


@contextmanager
def use_evaluation_mode(module: nn.Module, network: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode, until the last concurrent block on `network` ends.

    Args:
        module: The module to switch.
        network: Its submodule that other modules may share.
    """
    key = id(network)
    with _lock:
        _user_counts[key] += 1
    try:
        with _lock:
            if module.training:  # `eval` visits every submodule, a noticeable cost for a small one
                _switched_modules[key].append(module)
                module.eval()
        yield
    finally:
        with _lock:
            _user_counts[key] -= 1
            if not _user_counts[key]:
                del _user_counts[key]
                for switched_module in _switched_modules.pop(key, []):
                    switched_module.train()
