"""Runs the command line as `python -m internvl_train`, which is how torchrun and deepspeed start it."""

from internvl_train.cli import main

if __name__ == "__main__":
    main()
