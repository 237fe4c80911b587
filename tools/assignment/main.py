"""The end of the assignment's agent.py. make_assignment.py copies what follows the imports."""

import json
import signal
import time
from dataclasses import asdict
from pathlib import Path

import torch
import tyro
from torch.utils.tensorboard import SummaryWriter

from dueling_ddqn_atari import Args, TrainingState, make_envs, run_training_loop


def main(args: Args) -> None:
    """Train, log to TensorBoard, and save model.pt every 10,000 steps and at the end."""
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}"
    run_dir = Path("runs", name.replace("/", "-"))
    print(f"Training in {run_dir}", flush=True)
    interrupts: list[int] = []  # Ctrl-C takes effect after a step, and the workers outlive it
    signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    state = TrainingState(args, make_envs(args))
    start_time = time.monotonic()
    with SummaryWriter(str(run_dir)) as writer:
        rows = "".join(f"\n|{name}|{value}|" for name, value in asdict(args).items())
        writer.add_text("hyperparameters", "|param|value|\n|-|-|" + rows)
        (run_dir / "model.json").write_text(json.dumps(asdict(args)))
        for games, metrics in run_training_loop(args, state):
            for step, score, length in games:
                writer.add_scalar("charts/episodic_return", score, step)
                writer.add_scalar("charts/episodic_length", length, step)
            is_last = bool(interrupts) or state.step >= args.total_timesteps
            if is_last or state.step % 1_000 < args.num_envs:
                metrics["charts/SPS"] = state.step / (time.monotonic() - start_time)
                for tag, value in metrics.items():
                    writer.add_scalar(tag, value, state.step)
            if is_last or state.step % 10_000 < args.num_envs:
                scores = state.scores[-100:]
                mean_score = f"{sum(scores) / len(scores):.1f}" if scores else "-"
                print(f"step {state.step:,}, mean score of the last 100 games {mean_score}")
                torch.save(state.online.state_dict(), run_dir / "model.partial")
                (run_dir / "model.partial").replace(run_dir / "model.pt")  # never half-written
            if is_last:
                break
    state.envs.close()


if __name__ == "__main__":
    main(tyro.cli(Args))
