"""The names by which a model that 0.3.0 pickled finds its shared `forward`."""

from packlight.sharing import BodyForward, WholeForward

_BodyForward, _WholeForward = BodyForward, WholeForward
