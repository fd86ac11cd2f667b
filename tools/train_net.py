#!/usr/bin/env python3
"""`vda train`, under the name and with the flags that detectron2 users know."""

import sys

from vda.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
