"""Section 3.3 of the paper: the causal model F, and its abduction, action and prediction (Eq. 15-19)."""

from collections.abc import Iterable
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from dbvae_lib.data.dataset import Catalogue
from dbvae_lib.data.splitting import Split
from dbvae_lib.engine.batching import Batch, BatchLoader, Noise, TrainingSets
from dbvae_lib.engine.candidates import CandidateSet, get_candidate_count
from dbvae_lib.engine.estimator import Estimator
from dbvae_lib.engine.kernels import apply_linear, multiply_sparse
from dbvae_lib.engine.likelihood import compute_standard_kl
from dbvae_lib.engine.parameters import Count, Natural, Positive, Weight
from dbvae_lib.engine.ranking import VALIDATION_USERS, select_top_items
from dbvae_lib.engine.rows import DeviceMatrix
from dbvae_lib.engine.steps import Schedule
from dbvae_lib.engine.trainer import EarlyStoppingMonitor, get_default_batch_size, train_network
from dbvae_lib.utils.code_hash import is_library
from dbvae_lib.utils.device import CPU, to_float_tensor, to_numpy
from dbvae_lib.utils.memory import require_memory
from dbvae_lib.utils.sparse import (
    CSR,
    build_csr_from_lists,
    count_row_entries,
    get_fixed_sample,
    invert_nonzero,
    normalize_rows,
    scale_rows,
    select_entries,
    slice_rows,
)

Form = Literal["logits", "printed"]
ACTIONS = ("", "M", "B", "BM")
STORED_LIST_LENGTH = 100
VALIDATION_FRACTION = 0.1  # of the training clicks
# Training centres E_u on the batch above this number of users. On ML-20M, the mean of all users ends with a better fit.
BATCH_MEAN_USERS = 250_000
FIRST_ACTION_STREAM, EXOGENOUS_STREAM = 2**32, 2**33  # random streams, distinct from those of the epochs


class Exogenous(nn.Module):
    """alpha or beta for each item: its Gaussian posterior (Eq. 19), and the weight w that multiplies it."""

    def __init__(self, n_items: int, weight: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((n_items,), weight))
        self.mean = nn.Parameter(torch.ones(n_items))
        self.log_variance = nn.Parameter(torch.full((n_items,), -3.0))

    def forward(self, noise: Noise | None) -> Tensor:
        """Return w times a sample of the posterior or, if `noise` is None, times its mean."""
        deviation = noise.normal(self.mean) * (0.5 * self.log_variance).exp() if noise else 0
        return self.weight * (self.mean + deviation)

    def compute_kl(self) -> Tensor:
        return compute_standard_kl(self.mean, self.log_variance.exp(), self.log_variance)


class Mechanisms(nn.Module):
    """F: the three structural equations of Eq. 16."""

    s_p: Tensor

    def __init__(self, popularity: np.ndarray, form: Form) -> None:
        super().__init__()
        self.form, log_popularity = form, np.log(popularity)
        self.users, self.items = nn.Parameter(), nn.Parameter()  # E_u and E_i, empty until `initialize_embeddings`
        self.alpha, self.beta = Exogenous(len(popularity), 0.5), Exogenous(len(popularity), log_popularity.std())
        # Eq. 1 divides by a sum over the user's items, which cancels when the logarithm is standardised.
        s_p = (log_popularity - log_popularity.mean()) * invert_nonzero(log_popularity.std())
        self.register_buffer("s_p", to_float_tensor(s_p, CPU), persistent=False)

    def initialize_embeddings(self, n_users: int, width: int, noise: Noise) -> None:
        for embeddings, row_count in ((self.users, n_users), (self.items, len(self.s_p))):
            embeddings.data = 0.05 * noise.normal(embeddings.new_empty(row_count, width))

    def sample_exogenous(self, noise: Noise | None) -> tuple[Tensor, Tensor]:
        """Return w alpha and w beta: samples of their posteriors or, if `noise` is None, their means."""
        return self.alpha(noise), self.beta(noise)

    def embed_users(self, users: Tensor, use_batch_mean: bool = False) -> Tensor:
        """Return E_u, centred: a component that all users share would be a popularity term that do(B) cannot remove.

        The mean of all users gives each a small gradient, which Adam scales up to a full step until that user's first
        batch. A long first epoch then diverges. With `use_batch_mean`, only `users` get a gradient.
        """
        embeddings = self.users.index_select(0, users)
        return embeddings - (embeddings if use_batch_mean else self.users).mean(dim=0)

    def forward(
        self, user_embeddings: Tensor, candidates: CandidateSet, s_m: Tensor, s_p: Tensor, exogenous: Iterable[Tensor]
    ) -> Tensor:
        """Return the users x candidates logits of C."""
        alpha, beta = map(candidates.take, exogenous)
        m = apply_linear(user_embeddings, candidates.take(self.items)).addcmul_(alpha, s_m)
        b = beta * s_p
        return m + b if self.form == "logits" else candidates.softmax(m) + candidates.softmax(b)


def _standardize_match(histories: CSR, catalogue: Catalogue) -> tuple[CSR, np.ndarray]:
    """Return d_u and an offset per user, so that d_u . d_i - offset is S_m, standardised over the whole catalogue."""
    d_u, cooccurrence = (histories @ catalogue.categories).astype(np.float64), catalogue.category_cooccurrence
    mean = d_u @ cooccurrence.diagonal()
    mean_squares = [((d_u[rows] @ cooccurrence) * d_u[rows]).sum(axis=1) for rows in slice_rows(*d_u.shape)]
    variance = np.concatenate(mean_squares) - mean**2
    scale = invert_nonzero(np.sqrt(np.where(variance > 1e-12 * mean**2, variance, 0)))
    return scale_rows(d_u, scale), mean * scale


class MatchScorer:
    """Computes the standardised S_m of Eq. 1 for the users of `histories`."""

    def __init__(self, histories: CSR, catalogue: Catalogue, device: torch.device) -> None:
        d_u, offsets = _standardize_match(histories, catalogue)
        self.d_u, self.offsets = DeviceMatrix(d_u, device), to_float_tensor(offsets, device)
        self.d_i = DeviceMatrix(catalogue.categories, device)

    def __call__(self, users: Tensor, items: Tensor | None = None) -> Tensor:
        scores = multiply_sparse(self.d_i.take(items), self.d_u.take(users).dense().T).T.contiguous()
        return scores.sub_(self.offsets[users, None])


def compute_mean_match(lists: CSR, histories: CSR, catalogue: Catalogue) -> np.ndarray:
    """Return each user's mean standardised S_m over the items in their row of `lists`, or 0 if that is empty."""
    (d_u, offsets), weights = _standardize_match(histories, catalogue), normalize_rows(lists)
    products = [((weights[rows] @ catalogue.categories) * d_u[rows]).sum(axis=1) for rows in slice_rows(*d_u.shape)]
    return np.concatenate(products).astype(np.float64) - offsets * weights.sum(axis=1)


class SCM(Estimator):
    """The structural causal model of the training users' clicks.

    F and the posteriors of alpha and beta are fitted jointly on 90% of the training clicks. Early stopping maximises
    the mean log-likelihood of the other 10%, for at most 4,000 users.

    Args:
        seed: The seed of the initial embeddings and of all random draws.
        form: The interpretation of Eq. 16. With "printed", C is a softmax of the sum of two probabilities.
            With "logits", C is proportional to M times B.
        draws: Whether all actions use one sample of alpha and beta from their posteriors, rather than their means.
        width: The dimension of the user and item embeddings.
        learning_rate: The learning rate of AdamW.
        weight_decay: The weight decay of AdamW.
        max_epochs: The maximum number of epochs.
        patience: The number of epochs without improvement before training stops.
        candidates: The number of items that a sampled softmax adds to those of a batch, and from which the lists are
            selected. 0 is the whole catalogue, which is the default up to 100,000 items.
    """

    seed: Natural = 0
    form: Form = "logits"
    draws: bool = True
    width: Count = 32
    learning_rate: Positive = 0.02
    weight_decay: Weight = 0.1
    max_epochs: Count = 40
    patience: Count = 3
    candidates: Natural | None = None

    def log_likelihood(self, match: MatchScorer, batch: Batch, noise: Noise | None) -> Tensor:
        """Eq. 17, summed over the batch's users. If `noise` is None, alpha and beta are their means."""
        [clicks], candidates, network = batch.targets, batch.pool, self.network
        s_m, s_p = match(batch.users, candidates.items), candidates.take(network.s_p)
        embeddings = network.embed_users(batch.users, noise is not None and len(network.users) > BATCH_MEAN_USERS)
        logits = network(embeddings, candidates, s_m, s_p, network.sample_exogenous(noise))
        return clicks.values @ clicks.gather_from(candidates.log_softmax(logits))

    def loss(self, match: MatchScorer, batch: Batch) -> Tensor:
        """Minus Eq. 19, per user."""
        kl = self.network.alpha.compute_kl() + self.network.beta.compute_kl()
        return -(self.log_likelihood(match, batch, batch.noise) / len(batch.users) - kl / self.clicks.shape[0])

    def build(self, catalogue: Catalogue) -> None:
        self.network = Mechanisms(catalogue.popularity, self.form).to(self.device)

    def learn(self, split: Split) -> None:
        """Abduction: fit F and the posteriors. Then store the lists of every action."""
        self.clicks, n_users, noise = split.train, split.train.shape[0], Noise(self.seed, self.device)
        self.network.initialize_embeddings(n_users, self.width, noise)
        if candidate_count := get_candidate_count(len(self.catalogue), self.candidates):
            self.chosen["candidates"] = candidate_count
        permutation = np.random.default_rng(self.seed).permutation(split.train.nnz)
        is_validation = permutation < VALIDATION_FRACTION * len(permutation)
        train, validation = select_entries(split.train, ~is_validation), select_entries(split.train, is_validation)
        match, validation_loader = MatchScorer(train, self.catalogue, self.device), self._make_loader(validation)
        validation_users = get_fixed_sample(n_users, VALIDATION_USERS)

        def validate() -> float:
            batches = validation_loader.iterate_batches(self._split_users(validation_users, len(self.catalogue)), noise)
            total = sum(self.log_likelihood(match, batch, None) for batch in batches)
            return float(total) / max(count_row_entries(validation)[validation_users].sum().item(), 1)

        schedule = Schedule(
            seed=self.seed,
            batch_size=get_default_batch_size(n_users),
            max_epochs=self.max_epochs,
            patience=self.patience,
            learning_rate=self.learning_rate,
            weight_decay=self.weight_decay,
            average_decay=0,
            allows_cuda_graph=is_library(type(self).__module__),
        )
        losses, monitor = [partial(self.loss, match)], EarlyStoppingMonitor(validate, self.network, schedule)
        self.set_curve(
            train_network(
                self.name, self.network, lambda: losses, self._make_loader(train), monitor, schedule, self.runtime
            )
        )
        self.lists = self._predict_lists(ACTIONS, STORED_LIST_LENGTH)

    def draw_exogenous(self) -> tuple[Tensor, Tensor]:
        """Return the values of w alpha and w beta that every prediction uses."""
        noise = Noise(self.seed, self.device).reseed(EXOGENOUS_STREAM) if self.draws else None
        return self.network.sample_exogenous(noise)

    @torch.no_grad()
    def _predict_lists(self, actions: Iterable[str], n: int) -> np.ndarray:
        """Action and prediction: do(M) draws S_m from N(0, 1), do(B) draws S_p, and C gives the top `n` items."""
        (n_users, n_items), match = self.clicks.shape, MatchScorer(self.clicks, self.catalogue, self.device)
        noise_by_action = {
            action: Noise(self.seed, self.device).reseed(FIRST_ACTION_STREAM + ACTIONS.index(action))
            for action in actions
        }
        exogenous = self.draw_exogenous()
        lists = np.empty((len(noise_by_action), n_users, n), np.int32)
        user_groups = self._split_users(np.arange(n_users), n_items)
        loader = self._make_loader(CSR(self.clicks.shape))  # with no clicks, the candidates are only sampled items
        batches = loader.iterate_batches(user_groups, Noise(self.seed, self.device))
        for users, batch in zip(user_groups, batches, strict=True):
            candidates, items = batch.pool, to_numpy(batch.pool.take(torch.arange(n_items, device=self.device)))
            clicks, factual_s_m = self.clicks[users][:, items], match(batch.users, candidates.items)
            embeddings = self.network.embed_users(batch.users)
            for index, (action, noise) in enumerate(noise_by_action.items()):
                s_m = noise.normal(factual_s_m) if "M" in action else factual_s_m
                s_p = noise.normal(factual_s_m) if "B" in action else candidates.take(self.network.s_p)
                columns, _ = select_top_items(self.network(embeddings, candidates, s_m, s_p, exogenous), clicks, n)
                lists[index, users] = np.append(items, n_items)[columns]  # the padding column maps to `n_items`
        return lists

    def get_top_items(self, do: Iterable[str] = (), n: int = STORED_LIST_LENGTH) -> np.ndarray:
        """Return the items of `counterfactuals` as users x n column indices, best first, padded with `n_items`."""
        self.require_fitted()
        action = "".join(sorted(set(do)))
        if action not in ACTIONS or n < 1:
            raise ValueError(f'do may hold "M" and "B", and n must be at least 1; got do={do!r}, n={n}.')
        if n > STORED_LIST_LENGTH:
            return self._predict_lists([action], n)[0]
        return self.lists[ACTIONS.index(action), :, :n].copy()

    def counterfactuals(self, do: Iterable[str] = ("M", "B"), n: int = STORED_LIST_LENGTH) -> CSR:
        """Predict each training user's counterfactual clicks.

        Args:
            do: The variables to intervene on: "M" (the match) and "B" (the popularity). Empty is the factual model.
            n: The number of unclicked items per user.

        Returns:
            A binary matrix in the shape of `split.train`.

        Raises:
            ValueError: `do` has another value, or `n` is below 1.
        """
        return build_csr_from_lists(self.get_top_items(do, n), len(self.catalogue))

    @property
    def posteriors(self) -> pd.DataFrame:
        """The posteriors of alpha and beta, with one row per item. Only the means' products with w are identified."""
        self.require_fitted()
        columns: dict[str, np.ndarray] = {}
        for name, variable in (("alpha", self.network.alpha), ("beta", self.network.beta)):
            columns |= {
                f"{name} mean": to_numpy(variable.mean),
                f"{name} sd": to_numpy((0.5 * variable.log_variance).exp()),
                f"w {name}": to_numpy(variable(None)),
            }
        return pd.DataFrame(columns, index=self.catalogue.ids)

    def check(self, split: Split) -> None:
        split.catalogue.require_categories("The causal model")
        n_users, n_categories = split.train.shape[0], len(split.catalogue.category_names)
        prediction_batch_size = len(self._split_users(np.arange(n_users), len(split.catalogue))[0])
        batch_size = max(prediction_batch_size, get_default_batch_size(n_users))
        categories_per_item = count_row_entries(split.catalogue.categories).astype(np.int64)
        pair_count = min(int(np.square(categories_per_item).sum()), n_categories**2)
        # S_m holds each batch's users x categories densely: in float64, scaled, and in float32.
        byte_count = 36 * batch_size * n_categories + 32 * pair_count
        require_memory(byte_count, f"The causal model with {n_categories:,} categories", "Use fewer categories.")

    def _make_loader(self, clicks: CSR) -> BatchLoader:
        candidate_count = get_candidate_count(len(self.catalogue), self.candidates)
        return BatchLoader(TrainingSets([], [clicks]), self.catalogue.popularity, candidate_count, self.device)

    def _split_users(self, users: np.ndarray, n_items: int) -> list[np.ndarray]:
        """Split `users` into groups whose dense users x candidates matrix is small."""
        width = get_candidate_count(n_items, self.candidates) or n_items
        return [users[rows] for rows in slice_rows(len(users), width)]
