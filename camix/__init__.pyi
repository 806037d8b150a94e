from camix import augment as augment
from camix import data as data
from camix import losses as losses
from camix import metrics as metrics
from camix import models as models
from camix import optim as optim
from camix import posterior as posterior
from camix import posthoc as posthoc
from camix import report as report
from camix.errors import InputError as InputError
from camix.errors import TrainingError as TrainingError
from camix.metrics import ece as ece
from camix.runs.config import default_config as default_config
from camix.runs.config import load_config as load_config
from camix.runs.from_runs import combine as combine
from camix.runs.learner import Learner as Learner
from camix.runs.run import train as train
from camix.runtime.process import configure as configure
from camix.sweep.experiment import Experiment as Experiment
from camix.tools.adaptation.adapt import adapt as adapt
from camix.tools.calibration.calibration import Calibration as Calibration
from camix.tools.calibration.fitting import calibrate as calibrate
from camix.tools.calibration.scorecard import score as score
from camix.tools.predict.classifier import load as load
from camix.trainer import Trainer as Trainer
from camix.training.recipe import Recipe as Recipe

__version__: str
