"""Starts CUDA, and writes to a little GPU memory. Prints one line of JSON.

The probe passes this file's text to the python3 of the user's image, so it must stand alone and run on Python 3.6.
"""

import ctypes
import json
import platform
import uuid

_SIZE = 1 << 20
_PATTERN = 0x5A


class Failure(Exception):
    pass


def main() -> None:
    result = {"step": "load", "error": "", "version": 0, "count": 0, "uuid": ""}

    def call(name: str, *arguments: object) -> None:
        result["step"] = name
        code = getattr(cuda, name)(*arguments)
        if code:
            text = ctypes.c_char_p()
            cuda.cuGetErrorName(code, ctypes.byref(text))
            raise Failure(text.value.decode() if text.value else f"error {code}")

    try:
        cuda = ctypes.CDLL("libcuda.so.1")
        number, device = ctypes.c_int(), ctypes.c_int()
        call("cuDriverGetVersion", ctypes.byref(number))
        result["version"] = number.value
        call("cuInit", 0)
        call("cuDeviceGetCount", ctypes.byref(number))
        result["count"] = number.value
        call("cuDeviceGet", ctypes.byref(device), 0)
        # Only the second form tells a MIG slice from its card.
        identity = ctypes.create_string_buffer(16)
        call("cuDeviceGetUuid_v2" if hasattr(cuda, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid", identity, device)
        result["uuid"] = str(uuid.UUID(bytes=identity.raw))

        context, memory, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(_SIZE)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuMemAlloc_v2", ctypes.byref(memory), size)
        call("cuMemsetD8_v2", memory, ctypes.c_ubyte(_PATTERN), size)
        copy = ctypes.create_string_buffer(_SIZE)
        call("cuMemcpyDtoH_v2", copy, memory, size)
        if copy.raw != bytes([_PATTERN]) * _SIZE:
            raise Failure("other bytes came back than were written")
        call("cuMemFree_v2", memory)
    except OSError:
        result["error"] = "not found" if platform.libc_ver()[0] == "glibc" else "no glibc"
    except AttributeError:
        result["error"] = "no such function"
    except Failure as failure:
        result["error"] = str(failure)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
