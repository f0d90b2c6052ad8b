"""`python -m optimus_lightning.cli`, for launchers such as torchrun that take a module."""

from optimus_lightning.cli import main

if __name__ == "__main__":
    main()
