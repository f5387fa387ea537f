// Stands in for libnvidia-ml.so.1, which counts the cards without starting the driver.

int nvmlInit(void) { return 0; }

int nvmlDeviceGetCount_v2(int* count) {
  *count = 1;
  return 0;
}
