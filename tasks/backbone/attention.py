"""Aliases that let a model pickled by Packlight 0.3.0 find the hooks on its attention layers."""

from packlight.attention import SWITCH_BACK, SWITCH_ON

_switch_on, _switch_back = SWITCH_ON, SWITCH_BACK
