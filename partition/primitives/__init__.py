"""The operations that layers expand to. Each says in one place how it can be split, what it costs,
how it runs and how it is exported. `ir/primitive.py` describes those rules.

    Rows     a function of one row of each operand, and of vectors that all devices get
    Product  a product along a connectivity, with weights for each connection or shared ones
    Gather   for each connection or value, the row that it comes from
    Reduce   for each target, the sum or the maximum of what it reads
    Total    the same over all rows
    Whole    any function, of whole operands
    Stored   a constant or a weight
    loops    the values that enter and leave a loop
"""

from partition.primitives.affine import RowProduct
from partition.primitives.dense import DenseProduct
from partition.primitives.gathers import GatherEnds, GatherFlat
from partition.primitives.loops import EnterLoop, LeaveLoop
from partition.primitives.products import Product, TransposedProduct
from partition.primitives.reductions import ReduceConnections, ReduceWindow, Softmax
from partition.primitives.rows import Activate, EachRow, RowNorm, Rows, Whole, alike
from partition.primitives.scaled import Blend, Propagation
from partition.primitives.sitewise import ReduceWith
from partition.primitives.stored import Stored
from partition.primitives.totals import Running, Total
from partition.primitives.traced import Held, Result
