"""Plot learning curves and tabulate final scores.

    python plots/plot_curves.py runs --out curves.png --csv games.csv --table table.md

The code is in plots/curves/, which the wheel installs as the command ddqn-plot.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from plots.curves.cli import main

if __name__ == "__main__":
    main()
