"""Classes for runs that signal themselves at a chosen point, so that a test does not have to race with them."""

import os
import signal
import time

import torch
from lightning.pytorch import Callback

from tasks import RewardModel


class OnPlateau(RewardModel):
    """Its learning rate is high, so that the validation loss soon stops falling."""

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val/loss"}}


class Signal(Callback):
    """Reads `HOOK COUNT SIGNAL...` from the variable STOP_AT, and sends the signals to all ranks at that call."""

    def __init__(self):
        self.calls = 0
        self.hook, count, *self.signals = os.environ.get("STOP_AT", "none 0").split()
        self.count = int(count)
        setattr(self, self.hook, self.reached)

    def reached(self, trainer, *args):
        self.calls += 1
        if self.calls == self.count:
            for name in self.signals:
                os.kill(os.getpid(), getattr(signal, name))
                time.sleep(0.05)
