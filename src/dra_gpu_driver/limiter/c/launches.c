/* Every way of starting work on the GPU, and of waiting for it. */
#include "limiter.h"

#define METERED(stream, call)                                                              \
    if (!any_throttled)                                                                    \
        return call;                                                                       \
    struct sample *sample = begin_launch(stream);                                          \
    return end_launch(sample, call)

#define KERNEL handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, \
               unsigned block_y, unsigned block_z, unsigned shared_bytes, handle stream, void **arguments
#define KERNEL_ARGUMENTS function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, arguments

#define DEFINE_KERNEL(name, null_stream)                                                   \
    status name(KERNEL, void **extra) { METERED(stream ?: null_stream, DRIVER(name)(KERNEL_ARGUMENTS, extra)); }
DEFINE_BOTH(DEFINE_KERNEL, cuLaunchKernel)

#define DEFINE_COOPERATIVE(name, null_stream)                                              \
    status name(KERNEL) { METERED(stream ?: null_stream, DRIVER(name)(KERNEL_ARGUMENTS)); }
DEFINE_BOTH(DEFINE_COOPERATIVE, cuLaunchCooperativeKernel)

#define DEFINE_CONFIGURED(name, null_stream)                                               \
    status name(const struct launch_config *config, handle function, void **arguments, void **extra) { \
        METERED(config && config->stream ? config->stream : null_stream, DRIVER(name)(config, function, arguments, extra)); \
    }
DEFINE_BOTH(DEFINE_CONFIGURED, cuLaunchKernelEx)

#define DEFINE_GRAPH(name, null_stream)                                                    \
    status name(handle graph, handle stream) {                                             \
        stream = stream ?: null_stream;                                                    \
        if (any_graph_memory && !is_capturing(stream) && back_graph(graph, stream) == OUT_OF_MEMORY) \
            return OUT_OF_MEMORY;                                                          \
        METERED(stream, DRIVER(name)(graph, stream));                                      \
    }
DEFINE_BOTH(DEFINE_GRAPH, cuGraphLaunch)

status cuLaunch(handle function) { METERED(NULL, DRIVER(cuLaunch)(function)); }
status cuLaunchGrid(handle function, int width, int height) { METERED(NULL, DRIVER(cuLaunchGrid)(function, width, height)); }

status cuLaunchGridAsync(handle function, int width, int height, handle stream) {
    METERED(stream, DRIVER(cuLaunchGridAsync)(function, width, height, stream));
}

status cuLaunchCooperativeKernelMultiDevice(struct device_launch *launches, unsigned count, unsigned flags) {
    struct sample *samples[MAX_DEVICES];
    unsigned metered = any_throttled && launches ? (unsigned)smaller(count, MAX_DEVICES) : 0;
    for (unsigned i = 0; i < metered; i++)
        samples[i] = begin_launch(launches[i].stream);
    status result = DRIVER(cuLaunchCooperativeKernelMultiDevice)(launches, count, flags);
    for (unsigned i = 0; i < metered; i++)
        end_launch(samples[i], result);
    return result;
}

/* Work has finished and pools have shrunk. The share's other processes must see that even if this one now idles. */
static status after_waiting(status result) {
    settle_launches(false);
    update_caches();
    return result;
}

#define DEFINE_WAIT(name, null_stream) status name(handle target) { return after_waiting(DRIVER(name)(target)); }
DEFINE_BOTH(DEFINE_WAIT, cuStreamSynchronize)
DEFINE_WAIT(cuEventSynchronize, NULL)
DEFINE_WAIT(cuCtxSynchronize_v2, NULL)
status cuCtxSynchronize(void) { return after_waiting(DRIVER(cuCtxSynchronize)()); }
