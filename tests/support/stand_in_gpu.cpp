// The least that a CPU build of torch must find before it lets a tensor say that it is on cuda:0.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

const c10::Device kOnlyGpu{c10::DeviceType::CUDA, 0};

// One device with one stream, on which all work is done as soon as it is queued.
struct OneGpuGuard final : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device getDevice() const override { return kOnlyGpu; }
  c10::Device exchangeDevice(c10::Device) const override { return kOnlyGpu; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kOnlyGpu); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  bool queryEvent(void*) const override { return true; }
  void block(void*, const c10::Stream&) const override {}
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, OneGpuGuard);

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  void init() const override {}
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
