"""The `packlight` command, runnable from a checkout: `python train.py fit --data PreferenceDM`."""

from tasks.cli import main

if __name__ == "__main__":
    main()
