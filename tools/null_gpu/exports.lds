{
  global: cu*; __cuda*; nccl*; NullGpuReport; _exit;
  local: *;
};
