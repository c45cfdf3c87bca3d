"""Makes `benchmarks` importable. The root stays off the path, where its `kernels` would shadow another's."""

import sys
from pathlib import Path
from types import ModuleType

package = ModuleType("benchmarks")
package.__path__ = [str(Path(__file__).parents[2] / "benchmarks")]
sys.modules.setdefault("benchmarks", package)
