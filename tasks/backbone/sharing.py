"""Aliases that let a model pickled by Packlight 0.3.0 find its prefix-sharing `forward`."""

from packlight.sharing import BodyForward, WholeForward

_BodyForward, _WholeForward = BodyForward, WholeForward
