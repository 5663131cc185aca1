"""The diagnostic's plot: both actions' mean scores as the goal is swapped."""

from collections.abc import Sequence

from unstuck.analysis import style
from unstuck.runs.folder import Record


def draw(models: Sequence[Record]) -> bytes:
    with style.styled():
        figure, axes = style.panels(len(models), width=5.5 * len(models), height=3.6)
        for ax, model in zip(axes, models, strict=True):
            goals = range(len(model["repeated"]["mean"]))
            for action, colour in (("repeated", style.LOOP), ("alternative", style.colour(1))):
                ax.plot(goals, model[action]["mean"], "o-", color=colour, label=f"the {action} action")
                ax.fill_between(goals, model[action]["low"], model[action]["high"], color=colour, alpha=0.18, lw=0)
            ax.set_xticks(goals, ["true", *map(str, goals[1:])])
            ax.set_title(f"{model['model'][-50:]}\nσ = {model['sigma']:.2f}, {model['flip_rate']:.1%} flips")
            ax.set(xlabel="goal", ylabel="log-likelihood, from the repeated\naction's under the true goal")
        style.legend(figure, axes)
        return style.render(figure, "png")
