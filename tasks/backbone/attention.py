"""The names by which a model that 0.3.0 pickled finds the hooks on its attention layers."""

from packlight.attention import SWITCH_BACK, SWITCH_ON

_switch_on, _switch_back = SWITCH_ON, SWITCH_BACK
