"""Docstring sections that several DRO estimators share."""

from inspect import cleandoc
from typing import TypeVar

_T = TypeVar("_T")

_SECTIONS = {
    "rho": """\
rho : float or "auto", default="auto"
    The limit on the mean squared distance that rows move, in squared units of X. "auto" is
    the value under which a linear model best predicts rows that it has not seen. A network
    gets ten times that, within a small fraction of each feature's variance.""",
    "epsilon": """\
epsilon : float or "auto", default="auto"
    The limit on the length of each row's mean move, in units of X. 0 allows only noise of
    mean zero, and ``inf`` gives Wasserstein DRO. "auto" is √rho / 2.""",
    "loss": """\
loss : {"squared_error", "absolute_error", "quantile"}, default="squared_error"
    The loss whose worst case is minimized. "quantile" is the pinball loss.
quantile : float, default=0.5
    The quantile to predict under ``loss="quantile"``, strictly between 0 and 1.""",
    "solver": """\
solver : {"auto", "exact", "cvxpy", "torch"}, default="auto"
    "exact" uses a closed form or iterates to a certified gap. "cvxpy" solves the strong dual
    as a conic program, for small data. Both fit only linear models. "torch" trains any model
    against a gradient adversary. "auto" is "exact" where it applies, else "torch".""",
    "model": """\
hidden_layer_sizes : tuple of int, default=()
    The widths of an MLP with ELU activations. Empty means a linear model.
module : torch.nn.Module or callable, default=None
    Your own network, which is copied, or a callable ``(n_features, n_outputs)`` that builds
    one. It maps a batch of rows to shape (rows, n_outputs). A fresh one receives X centered
    and divided by one common scale, and learns standardized targets, or logits; any bound on its
    output is kept. One that is pretrained or has frozen layers works in the units of X and y.""",
    "penalty": """\
transport_penalty : float, default=None
    A fixed Lagrange multiplier λ in place of the budget rho: each row moves to maximise
    loss − λ‖Δ‖² within ‖Δ‖ ≤ epsilon. It selects torch and needs an explicit epsilon > 0.""",
    "cost": """\
cost_matrix : array-like of shape (n_features,) or (n_features, n_features), default=None
    M in ‖Δ‖² = ΔᵀMΔ: a positive definite matrix, or a weight for each feature, where ``inf``
    pins a feature. None is the identity. A Series or DataFrame matches X's columns by name.""",
    "intercept": """\
fit_intercept : bool, default=True
    Whether a linear model has an intercept. It is never penalised.""",
    "tol": """\
tol : float or "auto", default="auto"
    The duality gap to reach, relative to the risk. "auto" is 1e-10, or 1e-6 for CVXPY and
    for data too large for a Gram matrix; the other losses use 1e-8 in place of 1e-10. Torch does
    not use it.""",
    "training": """\
max_iter : int or "auto", default="auto"
    The most iterations; for torch, the number of Adam steps. "auto" suits the data's size.
warm_start : bool, default=False
    Start from the earlier fit.
batch_size : int or "auto", default="auto"
    Rows in a torch step. "auto" is 1024 for a linear model and 128 for a network.
learning_rate : float or "auto", default="auto"
    Adam's peak rate.
random_state : int, RandomState or None, default=None
    Seeds torch training. The other solvers are deterministic.
device : str, default="cpu"
    Where torch trains. The fitted model always lives on the CPU.
verbose : bool, default=False
    Show a progress bar while torch trains.""",
    "class_weight": """\
class_weight : dict or "balanced", default=None
    Multiplies the weight of each class's rows, as in ``LogisticRegression``.""",
    "classifier_tol": """\
tol : float or "auto", default="auto"
    The duality gap to reach, relative to the risk. For two classes "auto" is 1e-8, or 1e-6
    for wide sparse data. For more it is 1e-5, or 1e-4 for wide data. Torch does not use it.""",
    "search": """\
rhos : array-like or "auto", default="auto"
    The budgets to try. "auto" is five values around the default rho, a factor of √10 apart.
    It goes on beyond either end while the best lies there and the score still improves.
    With `X_target` the five values start at the default rho, and the grid is not extended.
epsilons : array-like or "auto", default="auto"
    The limits on mean moves to try. "auto" is the root of the default rho times 0, 0.25,
    0.5, 1 and ``inf``.
cv : int, splitter or iterable, default=None
    As in ``GridSearchCV``. None is five folds, stratified for a classifier. With
    ``rhos="auto"`` those folds depend on the rows' values and not on their order.
scoring : str or callable, default=None
    As in ``GridSearchCV``. None is R², D² for the other losses, or accuracy. It gets the held-out
    weights if there are any and it takes them.
n_jobs : int, default=None
    How many folds to fit at once, through joblib.""",
    "searched": """\
rho_ : float
    The chosen budget.
epsilon_ : float
    The chosen limit on mean moves.
best_score_ : float
    Their mean held-out score.
cv_results_ : dict of ndarray
    The table of scores, with the keys and row order of ``GridSearchCV``'s, less the times.
cost_matrix_ : ndarray of shape (n_features, n_features) or None
    The cost matrix learned from `X_target`, or else `cost_matrix`.
objective_ : float
    The worst-case training risk of the final fit, on all rows.
n_iter_ : int
    Iterations of the final fit.
n_features_in_ : int
    The number of features seen in `fit`.
feature_names_in_ : ndarray of shape (n_features,)
    Their names, when X had names that are all strings.""",
    "classifier": """\
classes_ : ndarray of shape (n_classes,)
    The labels.
coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    The coefficients of a linear model; one row for two classes.
intercept_ : ndarray of shape (1,) or (n_classes,)
    Its intercepts.
dual_gap_ : float
    Exact only: a bound on how far `objective_` is above its least value.
lambda_ : float
    Exact only: the dual's λ, which is the derivative of `objective_` in rho.""",
    "X_target": """\
X_target : array-like of shape (n_target_samples, n_features), default=None
    Unlabelled rows from where the model will run. The directions in which they differ from X
    become cheap for the adversary: see `cost_matrix_`. DataFrames match by column name.""",
    "classification_data": """\
X : {array-like, sparse matrix} of shape (n_samples, n_features)
    The features. The torch solver needs them dense.
y : array-like of shape (n_samples,)
    The labels.
sample_weight : array-like of shape (n_samples,), default=None
    Weights, which act as so many repeats of each row.""",
    "regression_data": """\
X : {array-like, sparse matrix} of shape (n_samples, n_features)
    The features. The torch solver needs them dense.
y : array-like of shape (n_samples,) or (n_samples, n_outputs)
    The target. Each output has its own adversary.
sample_weight : array-like of shape (n_samples,), default=None
    Weights, which act as so many repeats of each row.""",
    "fitted": """\
rho_ : float
    The budget used. Under `transport_penalty`, the budget that the adversary used.
epsilon_ : float
    The limit on mean moves used.
cost_matrix_ : ndarray of shape (n_features, n_features) or None
    The cost matrix learned from `X_target`, or else `cost_matrix`.
objective_ : float
    The worst-case training risk; under `transport_penalty`, the penalised one. For the exact
    solver with over two classes it is an upper bound. For a network, or a classifier trained
    by torch, it is a lower bound, measured on at most 1,000 rows.
n_iter_ : int
    Iterations run; 1 for a closed form.
loss_curve_ : list of float
    Torch only: the mean adversarial loss, on the training scale, in 20 stages.
n_features_in_ : int
    The number of features seen in `fit`.
feature_names_in_ : ndarray of shape (n_features,)
    Their names, when X had names that are all strings.""",
    "linear": """\
coef_ : ndarray of shape (n_features,) or (n_outputs, n_features)
    The coefficients of a linear model.
intercept_ : float or ndarray of shape (n_outputs,)
    Its intercept.
dual_gap_ : float
    Exact and CVXPY: a bound on how far `objective_` is above the optimum; 0 for a closed form.
lambda_ : float
    Exact and CVXPY: the dual's λ, which is the derivative of `objective_` in rho.""",
}


def fill_shared_docs(documented: _T) -> _T:
    """Fill the ``%(name)s`` fields of a docstring."""
    documented.__doc__ = cleandoc(documented.__doc__ or "") % _SECTIONS
    return documented
