const int t = threadIdx.x;
const i64 group = blockIdx.x;
