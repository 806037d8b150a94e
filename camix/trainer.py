"""The training algorithm of Wen et al. (2021, https://arxiv.org/abs/2010.09875), top to bottom.

    for each epoch:                                  Trainer.epochs
        for each batch:                              TrainStep
            λ       ← policy: by Beta(α, α), or 1    TrainStep.views, augment/policies/policy.py
            views   ← augment, then blend by λ       Views, augment/blend.py
            loss    ← model on the views             TrainStep.objective, models/kinds/, losses/
            weights ← update rule, and Lookahead     optim/
            the posterior observes the weights       posterior/
        policy ← validation's predictions            Trainer.end_epoch, augment/policies/camixup.py
    members ← the posterior, or the last weights     Trainer.finish

There are M members and K classes. A device holds b of a batch's B examples. Keys are made for the
whole batch and then dealt out, so an example gets the same view on any number of devices.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.special
from flax.traverse_util import flatten_dict, path_aware_map
from jax.typing import ArrayLike

from camix import augment
from camix.augment import Pairs
from camix.augment.augmentation import alternating_flips
from camix.data.dataset import Dataset, dataset_of_arrays
from camix.losses import View
from camix.losses.loss import apply_loss
from camix.metrics.scores import average_members
from camix.models import Ensemble
from camix.models.ensemble import Variables
from camix.optim import Pass
from camix.optim.update_rules import follow_changes, look_ahead
from camix.posterior import Clock
from camix.posterior.posterior import refit_norm
from camix.runtime import devices
from camix.runtime.backend import BackendChoices
from camix.trained import Trained, fitted_to
from camix.training import feed, states
from camix.training.gradient_accumulation import accumulate
from camix.training.manifold_mixup import blend_at_marks, count_places
from camix.training.recipe import Recipe, in_network
from camix.training.states import TrainState

_NO_STEP = 2**31  # No step has this number. It gives the key that is the same all through a run.


@dataclasses.dataclass(eq=False)
class Epoch:
    """What the trainer yields after each epoch, as NumPy arrays."""

    number: int  # From 1.
    scalars: dict[str, np.ndarray]  # Each step's "loss", "gradient_norm", and any of the loss's.
    logits: np.ndarray  # Validation's, [M, N, K].
    policy: Any  # The policy's state, before it saw those logits.
    _state: devices.LazyCopy

    @property
    def state(self) -> TrainState:
        """To save, to go on from, or to finish with. It leaves the devices only if it is read."""
        return self._state.on_host()


class Trainer:
    """Trains a `Recipe` on a data set. Saving and logging are its caller's, between the epochs.

    >>> from camix.models import mlp
    >>> x = np.random.default_rng(0).normal(size=(600, 2))
    >>> y = x[:, 0] > 0
    >>> recipe = Recipe(mlp, policy=augment.camixup(), epochs=2, batch_size=50)
    >>> trainer = Trainer.on_arrays(recipe, (x[:500], y[:500]), (x[500:], y[500:]))
    >>> *_, last = trainer.epochs()
    >>> trainer.finish(last.state)(x[:7]).shape
    (4, 7, 2)
    """

    def __init__(
        self, recipe: Recipe, dataset: Dataset, seed: int = 0, choices: BackendChoices | None = None
    ) -> None:
        info, choices = dataset.info, choices or recipe.choices(dataset.info)
        recipe.check(info, len(dataset.train))
        self.recipe, self.dataset, self.seed = recipe, dataset, seed
        self.steps_per_epoch = len(dataset.train) // recipe.batch_size
        self.model = recipe.model(info, choices)
        self.devices = recipe.devices(choices)
        self.feed = feed.Feed(dataset, self.devices, choices, seed)
        self.predictor = recipe.predictor(info, dataset.framing, seed, self.devices, choices)

    @classmethod
    def on_arrays(cls, recipe: Recipe, train: Any, validation: Any, seed: int = 0) -> "Trainer":
        """A trainer for two pairs of `inputs [N, ...]` and `labels [N]`, which count from 0."""
        return cls(recipe, dataset_of_arrays(train, validation), seed)

    def epochs(
        self,
        start: TrainState | None = None,
        advance: Callable[[int], object] = lambda steps: None,
        validate: Callable[[TrainState, int], np.ndarray] | None = None,
    ) -> Iterator[Epoch]:
        """Trains from `start`, by default the initial state, and yields after each epoch.

        `advance(steps)` is told of finished steps. `validate` may replace the method of that name.
        """
        start = start or self.initial_state()
        state, copy = self.devices.replicate(start), None
        for number in range(int(start.step) // self.steps_per_epoch + 1, self.recipe.epochs + 1):
            state, scalars = self.train_epoch(state, number, advance)
            if self.recipe.refit_norm and number == self.recipe.epochs:
                state = self.devices.replicate(self.refitted(devices.unreplicate(state)))
            logits = (validate or self.validate)(state, number)
            states.check_finite(logits, "Validation's logits", number)
            policy = devices.unreplicate(state.policy)
            state = self.end_epoch(state, logits, number)
            copy = devices.LazyCopy(state, previous=copy)
            yield Epoch(number, scalars, logits, policy, copy)

    def initial_state(self, weights: Variables | None = None) -> TrainState:
        """The state at step 0, with these `weights` or else new ones."""
        return states.initial_state(self.recipe, self.dataset, self.seed, weights)

    def step(self, epoch: int) -> "TrainStep":
        """The step of an epoch. Epochs that freeze the same parameters share one."""
        recipe, info, examples = self.recipe, self.dataset.info, len(self.dataset.train)
        places = count_places(recipe.blend, recipe.summary(info).marks)
        frozen, heads = tuple(recipe.backbone.frozen(epoch)), recipe.heads(info)
        return TrainStep(recipe.for_step(), self.model, examples, frozen, places, heads)

    def order(self, epoch: int) -> np.ndarray:
        """The ids `[steps, 1 or M, B]` of an epoch's examples."""
        return self.recipe.order(len(self.dataset.train), self.seed, epoch)

    def train_epoch(
        self, state: TrainState, epoch: int, advance: Callable[[int], object] = lambda steps: None
    ) -> tuple[TrainState, dict[str, np.ndarray]]:
        """Takes a `TrainStep` for each batch. `state` is on the devices, and is donated."""
        dispatches = self.feed.dispatches(self.step(epoch), self.order(epoch), epoch)
        state, scalars = feed.run(state, dispatches, advance)
        return state, feed.fetch(scalars, epoch, type(self.recipe.loss).__name__)

    def validate(self, state: TrainState, epoch: int) -> np.ndarray:
        """The logits `[M, N, K]` of the validation examples."""
        return self.predictor.logits(state.variables, self._validation)

    def end_epoch(self, state: TrainState, logits: np.ndarray, epoch: int) -> TrainState:
        """Lets the policy decide from validation's `logits [M, N, K]`, and the kind do its work."""
        kind, labels = self.recipe.kind, self.dataset.held_out["validation"].labels
        probs = scipy.special.softmax(logits, axis=-1)
        if len(probs) != kind.members(train=True):  # MC-Dropout is judged by its samples' mean.
            probs = np.stack([average_members(probs)] * kind.members(train=True))
        policy = devices.unreplicate(state.policy)
        decided = self.recipe.policy.update(*jax.device_put((policy, probs, labels)))
        state = state._replace(policy=self.devices.replicate(states.shaped_like(policy, decided)))
        if not kind.acts_between_epochs:
            return state
        state = devices.unreplicate(state)
        after = kind.end_epoch(jax.tree.map(np.array, state.variables), epoch == self.recipe.epochs)
        after = fitted_to(state.variables, after, "The variables from end_epoch")
        if self.recipe.lookahead:
            state = state._replace(average=follow_changes(state.average, state.variables, after))
        return self.devices.replicate(state.with_variables(after))

    def refitted(self, state: TrainState) -> TrainState:
        """`state` with BatchNorm's statistics re-estimated on unmixed examples."""
        return state.with_variables(refit_norm(self._trained(state), {}))

    def finish(self, state: TrainState) -> Trained:
        """The model that the last epoch's `state` gives, with the posterior's members."""
        trained = self._trained(state)
        members = self.recipe.posterior.members(state.posterior, trained)
        if self.recipe.refit_norm:  # A snapshot has kept the statistics of its time.
            members = [refit_norm(trained, x) if "batch_stats" in x else x for x in members]
        return trained.with_samples(members)

    @functools.cached_property
    def _validation(self) -> Any:
        return self.predictor.resident(self.dataset.held_out["validation"].inputs)

    def _trained(self, state: TrainState) -> Trained:
        return Trained(
            self.predictor, state.variables, lambda: self.dataset.train, optimizer=state.optimizer
        )


class Keys(NamedTuple):
    """A step's random keys, the same on every device. Their order fixes what a seed gives."""

    images: jax.Array
    policy: jax.Array
    blend: jax.Array
    dropout: jax.Array
    loss: jax.Array
    optimizer: jax.Array
    place: jax.Array  # For the layer at which Manifold Mixup blends.
    run: jax.Array  # The same in every step.

    @classmethod
    def of(cls, state: TrainState) -> "Keys":
        """They follow from the seed and the step's number, so resuming saves no generator."""
        key = jax.random.wrap_key_data(state.key)
        own = jax.random.split(jax.random.fold_in(key, state.step), len(cls._fields) - 1)
        return cls(*own, run=jax.random.fold_in(key, _NO_STEP))  # type: ignore[misc]

    def for_micro_batch(self, index: jax.Array | None) -> "Keys":
        """Those of one micro-batch, under gradient accumulation."""
        return self if index is None else Keys(*(jax.random.fold_in(key, index) for key in self))


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """One update, on one of the devices. Runs whose steps are equal compile once."""

    recipe: Recipe
    model: Ensemble
    examples: int  # In the training set.
    frozen: tuple[str, ...]  # The parameters that do not train, as "layer/name".
    places: int  # At how many hidden layers Manifold Mixup may blend; 0 for any other blend.
    heads: frozenset[Any]  # The last layers' parameters, for an optimiser that treats them apart.

    def __call__(self, state: TrainState, batch: feed.Minibatch) -> tuple[TrainState, feed.Scalars]:
        """The next state, and the scalars to log."""
        recipe, keys = self.recipe, Keys.of(state)
        clock = Clock(state.step + 1, recipe.steps(self.examples), self.steps_per_epoch)
        pairs, views = self.views(state, batch)
        gradient = functools.partial(self.gradient, state, keys, views)
        rule = recipe.update_rule(state.collections, self.examples, self.heads)
        updates, optimizer, (scalars, logits, collections) = rule.update(
            gradient, state.params, state.optimizer, keys.optimizer
        )
        params = optax.apply_updates(state.params, recipe.scaled_updates(updates))
        params = self.where_frozen(state.params, params)  # Momentum and decay would move them.
        variables = {"params": params, **states.same_on_all_devices(collections, recipe.norm_group)}
        average = state.average
        if recipe.lookahead:
            variables, average = look_ahead(
                variables, average, clock.step, recipe.lookahead, clock.steps
            )
        first_view = devices.whole_batch(jnp.split(logits, len(views), axis=1)[0])
        return state.with_variables(variables)._replace(
            step=clock.step,
            optimizer=optimizer,
            average=average,
            policy=recipe.policy.observe(state.policy, pairs, first_view),
            posterior=recipe.posterior.observe(
                state.posterior, states.without_frozen(variables), clock
            ),
        ), scalars

    def views(self, state: TrainState, batch: feed.Minibatch) -> tuple[Pairs, list[View]]:
        """The whole batch's pairs, and this device's slice of each view that the loss asks for."""
        recipe, keys = self.recipe, Keys.of(state)
        shape = recipe.kind.members(train=True), batch.ids.shape[1]
        pairs = Pairs.of(jnp.broadcast_to(batch.ids, shape), jnp.broadcast_to(batch.labels, shape))
        # Mixup's α is in the policy's state, from which each member draws a λ for each example.
        lam = jnp.broadcast_to(recipe.policy.draw(state.policy, keys.policy, pairs), shape)
        own_pairs = jax.tree.map(devices.own_share, pairs)
        views = recipe.loss.views(keys.loss, Views(self, state, batch.inputs, own_pairs, lam, keys))
        if recipe.loss.same_batch:
            views = jax.tree.map(lambda x: jnp.broadcast_to(x[:1], x.shape), views)
        return pairs, list(views)

    def gradient(
        self,
        state: TrainState,
        keys: Keys,
        views: list[View],
        params: Any,
        in_each_group: Callable | None = None,
    ) -> tuple[Any, Pass]:
        """The objective's gradient at `params` on the whole batch, as an `UpdateRule` calls it."""
        recipe = self.recipe
        count = recipe.groups(views[0].lam.shape[1]) if in_each_group else recipe.accumulate
        model = self.model.clone(micro_batches=count)

        def of_micro_batch(views: list[View], index: Any) -> tuple[Any, Pass]:
            given = model, state, keys.for_micro_batch(index), views
            gradient = jax.grad(functools.partial(self.objective, *given), has_aux=True)
            return in_each_group(gradient, params) if in_each_group else gradient(params)

        grads, found = accumulate(of_micro_batch, views, count)
        grads, scalars = devices.mean_over_devices((grads, found.scalars))
        scalars["gradient_norm"] = optax.tree.norm(grads)
        return grads, Pass(scalars, found.logits, state.collections | found.collections)

    def objective(
        self, model: Ensemble, state: TrainState, keys: Keys, views: list[View], params: Any
    ) -> tuple[jax.Array, Pass]:
        """What is minimised, on this device's `views`: the members' losses, and any others."""
        recipe, kind = self.recipe, self.recipe.kind
        at_mark = blend_at_marks(recipe.blend, views, keys.blend, networks=len(params))
        logits, features, collections, added_loss = model.outputs(
            {"params": self.where_frozen(state.params, params), **state.collections},
            model.preprocess(jnp.concatenate([view.inputs for view in views], axis=1)),
            devices.own_key(keys.dropout),
            train=True,
            with_features=recipe.loss.needs_features,
            at_mark=at_mark if self.places else None,
        )
        losses, scalars = apply_loss(recipe.loss, views, logits, features)
        penalty = kind.penalty(params, state.step / recipe.steps(self.examples), self.examples)
        objective = kind.objective(losses.mean(1)) + added_loss + penalty
        return objective, Pass(scalars, logits, collections)

    def where_frozen(self, old: Any, new: Any) -> Any:
        """The parameters `new`, but for the frozen, which stay `old` and so get no gradient."""
        fixed = flatten_dict(old)
        return path_aware_map(lambda at, x: fixed[at] if in_network(at) in self.frozen else x, new)

    @property
    def steps_per_epoch(self) -> int:
        """Only whole batches count."""
        return self.examples // self.recipe.batch_size


@dataclasses.dataclass(frozen=True)
class Views:
    """The `losses.Batch` of one step. It makes each `View` that the loss asks for, and no other."""

    step: TrainStep
    state: TrainState
    stored: jax.Array  # [1 or M, b, ...], as the data set holds them.
    pairs: Pairs  # Each [M, b].
    lam: jax.Array  # The policy's, [M, B].
    keys: Keys

    @property
    def shape(self) -> tuple[int, int]:
        """(M, B)."""
        return self.lam.shape[0], self.lam.shape[1]

    def mixed(self) -> View:
        """The view `[M, b, ...]` that the policy's λ gives, for the inputs and for the labels."""
        policy = self.step.recipe.policy
        view = self._blended(self.step.recipe.blend.for_policy(policy.own_dominates), self.lam)
        label_lam = policy.label_lambda(self.state.policy, self.pairs, view.lam)
        return view._replace(targets=self._targets(jnp.broadcast_to(label_lam, view.lam.shape)))

    def blend(self, lam: ArrayLike) -> View:
        """Each example blended with its partner by `lam`, a scalar or `[M, B]`."""
        return self._blended(self.step.recipe.blend, lam)

    def clean(self) -> View:
        """The cropped and flipped examples `[M, b, ...]`, and nothing more."""
        return self._view(self._cropped)

    def augmix(self, index: int) -> View:
        """The draw of AugMix `[M, b, ...]` that has this `index`."""
        return self._view(self._augment(self.step.recipe.augmix, self._cropped, index))

    def _blended(self, blend: augment.Blend, lam: ArrayLike) -> View:
        lam = devices.own_share(jnp.broadcast_to(jnp.asarray(lam, jnp.float32), self.shape))
        own, deal = self._augmented, functools.partial(devices.deal_keys, shape=lam.shape)
        inputs, kept = blend.on_batch(self.keys.blend, lam, own, devices.partners(own), deal)
        if not self.step.places:
            return self._view(inputs, kept)
        place = jax.random.randint(self.keys.place, (), 0, self.step.places + 1)  # 0 is the input.
        return self._view(jnp.where(place > 0, own, inputs), jnp.where(place > 0, lam, kept), place)

    @functools.cached_property
    def _cropped(self) -> jax.Array:
        x, recipe = self.stored, self.step.recipe
        if recipe.crop:
            x = self._on_each(augment.random_crop, 0, x, recipe.crop, recipe.crop_fill)
        if recipe.flip and recipe.alternate_flips:
            epoch = self.state.step // self.step.steps_per_epoch
            x = alternating_flips(self.keys.run, x, self.pairs.ids[: len(x)], epoch)
        elif recipe.flip:
            x = self._on_each(augment.random_flip, 1, x)
        return jnp.broadcast_to(x, (self.shape[0], *x.shape[1:]))

    @functools.cached_property
    def _augmented(self) -> jax.Array:
        recipe, plain = self.step.recipe, self._cropped.astype(jnp.float32)
        if not recipe.augmentation:
            return plain
        clean = 0 if recipe.loss.same_batch else recipe.kind.clean_members()
        others = self._augment(recipe.augmentation, self._cropped[clean:], 0)
        return jnp.concatenate([plain[:clean], others])

    def _augment(self, method: augment.Augmentation, x: jax.Array, draw: int) -> jax.Array:
        keys = self._image_keys(2 + draw, x).ravel()
        method = method.for_data(self.step.model.moments[0])
        return method.on_batch(keys, x.reshape(-1, *x.shape[2:])).reshape(x.shape)

    def _view(self, inputs: jax.Array, lam: ArrayLike = 1.0, place: ArrayLike = 0) -> View:
        ids, _, partner_ids, _ = self.pairs
        lam, place = jnp.full(ids.shape, lam, jnp.float32), jnp.full(ids.shape, place)
        x = inputs.astype(jnp.float32)
        return View(x, self._targets(lam), lam, ids, partner_ids, place=place)

    def _targets(self, lam: jax.Array) -> jax.Array:
        classes, smoothing = self.step.model.num_classes, self.step.recipe.label_smoothing
        own = augment.smooth_labels(self.pairs.labels, classes, smoothing)
        partner = augment.smooth_labels(self.pairs.partner_labels, classes, smoothing)
        return augment.mix(lam, own, partner)

    def _on_each(self, function: Callable, purpose: int, x: jax.Array, *settings: Any) -> jax.Array:
        each = jax.vmap(jax.vmap(lambda key, image: function(key, image, *settings)))
        return each(self._image_keys(purpose, x), x)

    def _image_keys(self, purpose: int, x: jax.Array) -> jax.Array:
        """Purposes 0 and 1 are crop and flip, and the others are draws of an augmentation."""
        return devices.deal_keys(jax.random.fold_in(self.keys.images, purpose), x.shape[:2])
