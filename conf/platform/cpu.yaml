name: cpu
# Most CPUs only emulate half precision, many times slower. Widening the weights loses nothing.
ar:
  dtype: float32
dit:
  dtype: float32
