"""The rename with POSIX semantics that NTFS has, for a Windows that lacks it, such as Wine.

It takes two steps, so it shows only that mmstore asks rightly and goes on rightly.
"""

import ctypes
import os
import tempfile

FILE_RENAME_INFO_EX, REPLACE_IF_EXISTS, POSIX_SEMANTICS = 22, 1, 2
INVALID_PARAMETER = 87


class RenameInfo(ctypes.Structure):
    _fields_ = (
        ("flags", ctypes.c_uint32),
        ("root", ctypes.c_void_p),
        ("nbytes", ctypes.c_uint32),
        ("name", ctypes.c_wchar * 1),
    )


def add_posix_rename(patch):
    from mmstore.system import kernel32 as k

    real = k.SetFileInformationByHandle

    def set_information(handle, kind, request, size):
        done = real(handle, kind, request, size)
        if done or kind != FILE_RENAME_INFO_EX or k.last_error() != INVALID_PARAMETER:
            return done
        info, start = RenameInfo.from_buffer_copy(request), RenameInfo.name.offset
        assert info.flags == REPLACE_IF_EXISTS | POSIX_SEMANTICS and not info.root
        assert size >= ctypes.sizeof(info) + info.nbytes and not request[start + info.nbytes]
        target = request[start : start + info.nbytes].decode("utf-16-le")
        source = ctypes.create_unicode_buffer(1024)
        assert k.GetFinalPathNameByHandleW(handle, source, len(source), 0)
        aside = os.path.join(tempfile.gettempdir(), os.urandom(8).hex())
        os.rename(target, aside)
        os.rename(source.value, target)
        os.remove(aside)
        return True

    patch.setattr(k, "SetFileInformationByHandle", set_information)
