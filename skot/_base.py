"""The base of all estimators: an atomic fit, and a versioned pickle."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Self

from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import UNUSED

from skot import _saved
from skot._arrays import UserData
from skot._validation import check_parameters


class Estimator(BaseEstimator):
    """Base of the public estimators.

    Each sets ``__module__ = "skot"``, so that pickles name it by its public path.
    """

    @contextmanager
    def _fit_atomically(
        self, solvers: tuple[str, ...] = (), warm_start: bool = False
    ) -> Iterator[Self | None]:
        """Check the parameters and clear the fitted state; put it back if the block fails.

        Under `warm_start` it yields the estimator as it was, if it had been fitted.
        """
        check_parameters(type(self).__name__, self.get_params(deep=False), solvers)
        before = self.__dict__
        previous = copy.copy(self) if warm_start and "_model_" in before else None
        try:
            self.__dict__ = {name: value for name, value in before.items() if name[-1] != "_"}
            yield previous
        except BaseException:
            self.__dict__ = before
            raise

    def __getstate__(self) -> _saved.State:
        return _saved.serialize_state(super().__getstate__())

    def __setstate__(self, state: _saved.State) -> None:
        super().__setstate__(_saved.deserialize_state(type(self), state))


class Scorer(BaseEstimator):
    """Base of the scorers. Being an estimator lets a search route weights to `score`."""

    __metadata_request__score = {"estimator": UNUSED, "sample_weight": True}
    _factory: str

    def score(
        self, estimator: BaseEstimator, X: UserData, y: UserData, sample_weight: UserData = None
    ) -> float:
        raise NotImplementedError

    def __call__(
        self,
        estimator: BaseEstimator,
        X: UserData,
        y: UserData = None,
        sample_weight: UserData = None,
    ) -> float:
        return self.score(estimator, X, y, sample_weight)

    def _accept_sample_weight(self) -> bool:
        """Multi-metric scoring in scikit-learn calls this on each scorer."""
        return True

    def __reduce__(self) -> tuple[object, ...]:
        # A saved search names only the public function that made its scorer.
        factory = partial(getattr(import_module("skot"), self._factory), **self.get_params(False))
        return factory, (), {k: v for k, v in vars(self).items() if k == "_metadata_request"}
