"""An episode as a line of `episodes.jsonl`."""

from dataclasses import asdict

from unstuck.agent.episodes import Episode
from unstuck.evaluation.metrics import count_retries
from unstuck.runs.folder import Record


def episode_record(select: str, episode: Episode, questions: bool = False) -> Record:
    # After an error, the last decision may have no step.
    turns = [
        {key: value for key, value in vars(decision).items() if key not in ("reply", "log_probs")}
        | {"cost": asdict(decision.cost), "valid_actions": situation.actions}
        | {"observation": step.observation, "progress": step.progress}
        for situation, decision, step in zip(episode.situations, episode.decisions, episode.steps[1:], strict=False)
    ]
    scored = episode.error is None
    return {
        "select": select,
        "seed": episode.seed,
        "task": episode.task.id,
        "kind": episode.task.kind,
        "goal": episode.situations[0].goal if episode.situations else episode.task.goal,
        "end": episode.end,
        "reason": episode.reason,
        "error": episode.error,
        "reward": episode.reward if scored else None,
        "success": episode.steps[-1].success if scored else None,
        "progress": episode.steps[-1].progress if scored else None,
        "pass_at_1": episode.steps[-1].success and len(turns) == 1 if scored and questions else None,
        "diverged": episode.diverged,
        "retries": count_retries([decision.action for decision in episode.decisions]),
        "opening": episode.situations[0].opening if episode.situations else None,
        "turns": turns,
    }
