# Video and graphics need more of the driver's libraries than CUDA does.
#
#     docker stack deploy -c video.yaml media
#
# The variable replaces the default of compute,utility, so it names those too. Where GPUs arrive by CDI, a task gets all
# the libraries whatever it says. Set it anyway, so that the service also works on nodes with NVIDIA's older hook.
version: "3.8"

services:
  transcoder:
    image: ${IMAGE:-registry.example.com/transcoder}
    environment:
      NVIDIA_DRIVER_CAPABILITIES: compute,utility,video  # NVENC and NVDEC, as in ffmpeg -c:v h264_nvenc
    deploy:
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_t4
                value: 1

  renderer:
    image: ${IMAGE:-registry.example.com/renderer}
    environment:
      NVIDIA_DRIVER_CAPABILITIES: compute,utility,graphics  # OpenGL, EGL and Vulkan; add display for X11
    deploy:
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_l4
                value: 1
