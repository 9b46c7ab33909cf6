"""Write the loop's page, which says how it ended. A last model gets the physical checks."""

from mlip.config.schema import build_section
from mlip.core.findings import Finding, Level, logged, stored
from mlip.core.text import counted
from mlip.evaluation.checks.suite import SECONDS, Checks, run_checks
from mlip.evaluation.evaluate import checks_section
from mlip.evaluation.grouping import read_together
from mlip.evaluation.report.page import render_topics
from mlip.integrations.calculator import MLIPCalculator
from mlip.models.file.model_file import ModelFile, read_model
from mlip.parallel.world import World
from mlip.preparation.prepare import prepare
from mlip.scoring.scores import score_sets
from mlip.system.signals import stop_request
from mlip.workflows.active_learning.folder import BUDGET, CONVERGED, RUNNING, LoopFolder
from mlip.workflows.active_learning.gathering import Gathering
from mlip.workflows.active_learning.history import History
from mlip.workflows.evaluate.own_frames import recorded_settings

STEPS_PER_SECOND = 5  # of training, for a second of checks. A model that has hardly been trained deserves few


def outcome(status: str, history: History) -> tuple[Finding, str]:
    """Return the page's headline, and the same with its reason."""
    labels, error = sum(map(len, history.column("taken"))), history.summaries[-1].force_rmse
    level, title, advice = {
        CONVERGED: (Level.PASS, "The loop has converged", " A lower learn.tolerance carries it on."),
        BUDGET: (Level.CAUTION, "The loop has spent its budget and has not converged", " Raise learn.rounds to go on."),
    }.get(status, (Level.INCOMPLETE, "The loop is at work", ""))
    text = f"{title}, with {counted(labels, 'new label')} in {counted(history.numbers[-1], 'round')}."
    if error is not None:
        text += f" The force RMSE on the last new frames was {1000 * error:.0f} meV/Å"
        text += f", and learn.tolerance asks for {1000 * history.tolerance:g}."
    return Finding(level, title), text + advice


def write_page(folder: LoopFolder, status: str, history: History, gathering: Gathering) -> None:
    model, sections = read_model(folder.model), history.topics()
    (headline, reason), findings = outcome(status, history), stored(model.provenance)
    if status != RUNNING:
        with stop_request().at_once():
            sections.append(checks_section(checked := _checked(model, gathering)))
        findings += checked.findings.values()
        logged(one for one in checked.findings.values() if one.level >= Level.CAUTION)
    findings = [Finding(headline.level, reason), *sorted(findings, key=lambda one: -one.level)]
    if (worst := max(one.level for one in findings)) > max(headline.level, Level.INCOMPLETE):
        headline = Finding(worst, f"{headline.text}; {'heed the cautions' if worst < Level.FAIL else 'a check failed'}")

    lead = f"The report on the model's errors is {history.rounds[-1].path.name}/run/report.html."
    folder.write(folder.path / "report.html", render_topics(headline, findings, sections, lead))


def _checked(model: ModelFile, gathering: Gathering) -> Checks:
    head = gathering.given.head if len(model.spec.conditions.heads) > 1 else None
    calculator = MLIPCalculator(model, device=gathering.device, head=head, uncertainty=model.uncertainty is not None)
    config = build_section("data", recorded_settings(model) | {"data.path": str(gathering.folder.data)})
    sets = prepare(config, gathering.cutoff, known=model.spec.conditions).reported
    scores = score_sets(calculator.engine, sets, World(device=calculator.engine.capabilities.device), config.max_atoms)
    seconds = min(SECONDS, model.provenance["step"] / STEPS_PER_SECOND + 1)
    return run_checks(calculator, scores, read_together(list(sets.values()), model.spec.elements), seconds, None)
