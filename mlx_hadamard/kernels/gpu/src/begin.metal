// MLX declares these two only if it finds their names in a kernel's body.
const int t = thread_position_in_threadgroup.x;
const i64 group = threadgroup_position_in_grid.x;
