"""The fitted map in the user's units, evaluated in float64 and in chunks."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import DTypeLike
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from skot._arrays import Array, iter_row_slices, map_rows, to_dense
from skot._training import as_tensor, map_tensors
from skot.transport.brenier.gradient_map import ConjugateResult, GradientMap
from skot.transport.brenier.latent_transform import AffineTransform
from skot.transport.columns.column_maps import ColumnMaps
from skot.transport.columns.imputation import MIN_CHUNK_ROWS, AnyGaussian, FactorGaussian, Gaussian
from skot.transport.columns.inference import integrate_cells, resolve_cells
from skot.transport.columns.nominal import NominalModel
from skot.transport.conditions.encoder import Encoder
from skot.transport.context import ConditionBatch

INVERSE_TOLERANCE = 1e-9
DRAW_TOLERANCE = 1e-4  # far below the error of a fitted distribution
_CUDA_CHUNK_FACTOR, _MIN_CUDA_ROWS = 32, 2000
VALUE_TOLERANCE = 3e-4  # the conjugate's error is the square of its maximiser's


@dataclass(frozen=True)
class TransportMap:
    """x ↦ matching(∇g(source⁻¹(x))). The array methods take rows and their conditions' codes."""

    encoder: Encoder
    gradient: GradientMap
    source: ColumnMaps  # from working coordinates to the source's units
    target: ColumnMaps  # and to the target's, as the metric has it
    matching: ColumnMaps  # the same as `transform` has it, matched to the target's values
    source_matching: ColumnMaps  # from the inverse's output onto the source's values
    nominal: NominalModel | None = None  # a density's own law of unordered labels
    gap_draw_count: int = 128  # in a density's integral over missing cells; see `integrate_cells`

    @classmethod
    def from_gradient(cls, encoder: Encoder, gradient: GradientMap) -> "TransportMap":
        """∇g alone, in working coordinates."""
        none = ColumnMaps.make_identity()
        return cls(encoder, gradient, none, none, none, none)

    def select_device(self, name: str | torch.device, row_count: int) -> "TransportMap":
        """Return the map on a CUDA device, if `name` is an available one and the rows are many."""
        if (
            row_count < _MIN_CUDA_ROWS
            or not str(name).startswith("cuda")
            or not torch.cuda.is_available()
        ):
            return self
        return map_tensors(lambda tensor: tensor.to(name), self)

    def apply_to_rows(
        self,
        function: Callable[[Tensor, ConditionBatch], Tensor],
        values: Array,
        codes: Array,
        dtype: DTypeLike = np.float64,
        matrices: bool = False,
        is_sparse: bool = False,
    ) -> Array:
        """Apply a function of points, which are columns, to rows."""

        like = self.gradient.coordinates.std

        def apply_to_chunk(rows: slice) -> Array:
            points = as_tensor(to_dense(values[rows])).to(like).T.contiguous()
            context = self.encoder.make_batch(as_tensor(codes[rows], like), rows.start)
            result = function(points, context)
            return (
                (result.T if result.ndim == 2 else result)
                .contiguous()
                .cpu()
                .numpy()
                .astype(dtype, copy=False)
            )

        feature_count = max(
            values.shape[1], self.gradient.G.size, self.gradient.coordinates.source.trend.shape[1]
        )
        if self.source.columns:  # inverting the curves keeps many temporaries
            feature_count = max(feature_count, 4 * values.shape[1])
        if (correction := self.gradient.coordinates.source.correction) is not None:
            feature_count = max(feature_count, correction.leading[0].numel())
        if like.is_cuda:  # a launch costs as much as a chunk of the processor's cache size
            feature_count = -(-feature_count // _CUDA_CHUNK_FACTOR)
        row_count, size = values.shape[0], 2 * feature_count
        with torch.inference_mode():
            if is_sparse:
                slices = iter_row_slices(row_count, size, min_size=MIN_CHUNK_ROWS)
                chunks = map(apply_to_chunk, slices)
                return sparse.vstack([sparse.csr_array(chunk) for chunk in chunks], format="csr")
            if matrices:
                return map_rows(apply_to_chunk, row_count, feature_count * len(like) // 2, 1)
            return map_rows(apply_to_chunk, row_count, size, MIN_CHUNK_ROWS)

    def apply_solver_to_rows(
        self,
        function: Callable[[Tensor, ConditionBatch], ConjugateResult],
        values: Array,
        codes: Array,
        dtype: DTypeLike = np.float64,
        is_sparse: bool = False,
    ) -> Array:
        """The same for a function that solves for the conjugate, with one warning if it misses."""
        misses = []

        def solve_chunk(points: Tensor, context: ConditionBatch) -> Tensor:
            result, unconverged_count = function(points, context)
            misses.append(unconverged_count)
            return result

        result = self.apply_to_rows(solve_chunk, values, codes, dtype, is_sparse=is_sparse)
        if any(misses):
            warnings.warn(
                f"The inverse map missed its tolerance on {sum(misses)} of {len(codes)} rows.",
                ConvergenceWarning,
                stacklevel=4,
            )
        return result

    def map_points(
        self, x: Tensor, context: ConditionBatch, nan_columns: list[int] | None = None
    ) -> Tensor:
        """Transform points. Given the `nan_columns`, it does not branch on their values."""
        moved = self.gradient.forward(self.to_source_space(x, context, nan_columns), context)
        return torch.where(x != x, x, self.matching.forward(moved, context.category))

    def to_source_space(
        self, x: Tensor, context: ConditionBatch, nan_columns: list[int] | None = None
    ) -> Tensor:
        side = self.gradient.coordinates.source
        return self.resolve_points(self.source, side, x, context, nan_columns)

    def to_target_space(self, maps: ColumnMaps, z: Tensor, context: ConditionBatch) -> Tensor:
        return self.resolve_points(maps, self.gradient.coordinates.target, z, context)

    def resolve_points(
        self,
        maps: ColumnMaps,
        side: AffineTransform,
        points: Tensor,
        context: ConditionBatch,
        nan_columns: list[int] | None = None,
    ) -> Tensor:
        """Return the working coordinates of one side's points, with their ties resolved."""
        get_gaussian = partial(self._get_gaussian, side, context)
        return resolve_cells(maps, points, context, get_gaussian, nan_columns)

    def _get_gaussian(self, side: AffineTransform, context: ConditionBatch) -> AnyGaussian:
        """Return the Gaussian with a sample's moments, in working coordinates."""
        mean = side.mean + side.compute_offsets(context)
        if side.factors is not None:
            return FactorGaussian(mean, *side.factors)
        root = side.basis / self.gradient.coordinates.std
        precision = root @ root.T
        diagonal = (root * root).sum(1)
        identity = torch.eye(root.shape[0], dtype=root.dtype, device=root.device)
        # A flat sample has a singular precision.
        ridge = torch.where(diagonal > 0, 1e-6 * diagonal, 1.0)
        return Gaussian(mean, precision + identity * ridge)

    def forward(self, X: Array, codes: Array, is_sparse: bool = False) -> Array:
        return self.apply_to_rows(self.map_points, X, codes, X.dtype, is_sparse=is_sparse)

    def inverse(
        self, Z: Array, codes: Array, tolerance: float = INVERSE_TOLERANCE, is_sparse: bool = False
    ) -> Array:
        def compute_preimage(z: Tensor, context: ConditionBatch) -> ConjugateResult:
            working = self.to_target_space(self.matching, z, context)
            x, unconverged_count = self.gradient.inverse(working, context, tolerance)
            x = self.source_matching.forward(
                self.source.forward(x, context.category), context.category
            )
            return ConjugateResult(torch.where(z != z, z, x), unconverged_count)

        return self.apply_solver_to_rows(compute_preimage, Z, codes, Z.dtype, is_sparse)

    def compute_potential(self, X: Array, codes: Array, origin: Tensor | float = 0.0) -> Array:
        def compute_value(x: Tensor, context: ConditionBatch) -> Tensor:
            return self.gradient.compute_potential(
                self.to_source_space(x, context),
                context,
                origin if isinstance(origin, float) else origin.to(x),
            )

        return self.apply_to_rows(compute_value, X, codes)

    def compute_conjugate(self, Z: Array, codes: Array) -> Array:
        def compute_value(z: Tensor, context: ConditionBatch) -> ConjugateResult:
            working = self.to_target_space(self.target, z, context)
            return self.gradient.compute_conjugate(
                working, context, self.gradient.origin, VALUE_TOLERANCE
            )

        return self.apply_solver_to_rows(compute_value, Z, codes)

    def compute_jacobian(self, X: Array, codes: Array) -> Array:
        def compute_matrices(x: Tensor, context: ConditionBatch) -> Tensor:
            working = self.to_source_space(x, context)
            matrices = (
                self.gradient.compute_hessian(working, context)
                * self._compute_input_slope(working, context).T[:, None]
            )
            matrices = self.matching.apply_jacobian(
                self.gradient.forward(working, context), context.category, matrices
            )
            return matrices.masked_fill(x.T.isnan()[:, None] | x.T.isnan()[:, :, None], torch.nan)

        return self.apply_to_rows(compute_matrices, X, codes, matrices=True)

    def compute_log_det_jacobian(self, X: Array, codes: Array) -> Array:
        def compute_value(x: Tensor, context: ConditionBatch) -> Tensor:
            working = self.to_source_space(x, context)
            log_det = self._compute_latent_log_det(working, context)[0]
            return log_det + (self._compute_input_slope(working, context).log() + 0 * x).sum(0)

        return self.apply_to_rows(compute_value, X, codes, matrices=True)

    def compute_log_density(self, X: Array, codes: Array) -> Array:
        """By the change of variables, for a map onto the standard normal."""
        nominal, others = self.nominal, X
        label_count = 0 if nominal is None else len(nominal.columns)
        if nominal is not None:
            X = to_dense(X)
            others = np.where(np.isin(np.arange(X.shape[1]), nominal.columns), np.nan, X)

        def compute_latent_log_density(working: Tensor, context: ConditionBatch) -> Tensor:
            log_det, moved = self._compute_latent_log_det(working, context)
            normal = self.matching.forward(moved, context.category)
            log_density = log_det - (normal**2 + np.log(2 * np.pi)).sum(0) / 2
            if nominal is None:
                return log_density
            # The labels depend on the missing cells, so their term belongs in the integral.
            rows = X[context.row_index.cpu().numpy()]
            drawn = self.source.forward(working, context.category).T.cpu().numpy()
            drawn[:, nominal.columns if self.gap_draw_count else slice(None)] = np.nan
            terms = nominal.compute_log_probability(
                np.where(np.isnan(rows), drawn, rows), context.features.T.cpu().numpy()
            )
            return log_density + as_tensor(terms, log_density)

        def compute_value(x: Tensor, context: ConditionBatch) -> Tensor:
            get_gaussian = partial(self._get_gaussian, self.gradient.coordinates.source, context)
            return integrate_cells(
                self.source,
                x,
                context,
                get_gaussian,
                compute_latent_log_density,
                self.gap_draw_count,
                label_count,
            )

        return self.apply_to_rows(compute_value, others, codes, matrices=True)

    def _compute_latent_log_det(
        self, working: Tensor, context: ConditionBatch
    ) -> tuple[Tensor, Tensor]:
        """Return the log-determinant of all that follows the source's curves, and ∇g."""
        moved = self.gradient.forward(working, context)
        log_slope = self.matching.compute_slope(moved, context.category).log().sum(0)
        return self.gradient.compute_log_det_hessian(working, context) + log_slope, moved

    def _compute_input_slope(self, working: Tensor, context: ConditionBatch) -> Tensor:
        """A tied cell's latent variable does not move with its value, so its slope is 0."""
        slope = self.source.compute_slope(working, context.category)
        return torch.where(slope > 0, 1 / slope, 0.0)
