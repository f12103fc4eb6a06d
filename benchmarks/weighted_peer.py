"""SCOPE-RL's self-normalised estimators, in an environment of its own, which has no tdformer.

`benchmarks.trust` starts this as `python weighted_peer.py INPUT.npz`. It prints JSON.
"""

import json
import sys

import numpy as np
from scope_rl.ope.discrete import SelfNormalizedDR, SelfNormalizedPDIS


def main() -> None:
    given = {name: x if x.ndim else x.item() for name, x in np.load(sys.argv[1]).items()}
    peers = {"importance": SelfNormalizedPDIS(), "doubly-robust": SelfNormalizedDR()}
    print(json.dumps({name: x.estimate_policy_value(**given) for name, x in peers.items()}))


if __name__ == "__main__":
    main()
