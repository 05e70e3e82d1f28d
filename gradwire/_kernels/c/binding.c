/* The Python module. One function serves every kernel: it turns arguments into gw_args as
 * kernels.def says, and runs the kernel at the chosen level.
 */
#include <Python.h>

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "dispatch.h"
#include "tables.h"

/* Work on fewer bytes than this is over before another thread could take the GIL. */
enum { RELEASE_BYTES = 32768 };

/* The only state that changes after import, so nothing here needs the GIL. */
static _Atomic int level;

static PyObject *call(PyObject *index, PyObject *const *given, Py_ssize_t count) {
    const gw_entry *entry = gw_kernels + PyLong_AsSize_t(index);
    if ((size_t)count != strlen(entry->arguments))
        return PyErr_Format(PyExc_TypeError, "%s takes arguments %s", entry->name,
                            entry->arguments);
    gw_arg a[GW_MAX_ARGS];
    Py_buffer views[GW_MAX_ARGS];
    Py_ssize_t held = 0, bytes = 0;
    PyObject *result = NULL;
    for (Py_ssize_t k = 0; k < count; k++) {
        char kind = entry->arguments[k];
        if (kind == 'i') {
            a[k].i = PyLong_AsUnsignedLongLongMask(given[k]);
            if (a[k].i == (uint64_t)-1 && PyErr_Occurred()) goto done;
        } else if (kind == 'f') {
            a[k].f = PyFloat_AsDouble(given[k]);
            if (a[k].f == -1 && PyErr_Occurred()) goto done;
        } else {
            Py_buffer *view = views + held;
            if (PyObject_GetBuffer(given[k], view, kind == 'w' ? PyBUF_WRITABLE : PyBUF_SIMPLE))
                goto done;
            held++;
            a[k].data = view->buf;
            a[k].item = (size_t)MAX(view->itemsize, 1);
            a[k].n = (size_t)view->len / a[k].item;
            bytes += view->len;
        }
    }
    gw_kernel kernel = entry->at_level[level];
    PyThreadState *thread = bytes >= RELEASE_BYTES ? PyEval_SaveThread() : NULL;
    int64_t status = gw_run(kernel, a);
    if (thread) PyEval_RestoreThread(thread);
    result = status == GW_MISUSE
                 ? PyErr_Format(PyExc_ValueError, "the buffers given to %s do not fit", entry->name)
                 : PyLong_FromLongLong(status);
done:
    while (held) PyBuffer_Release(views + --held);
    return result;
}

static PyObject *use_level(PyObject *module, PyObject *wanted) {
    (void)module;
    long number = PyLong_AsLong(wanted);
    if (number == -1 && PyErr_Occurred()) return NULL;
    if (number < 0 || number > gw_best_level())
        return PyErr_Format(PyExc_ValueError, "this CPU has no SIMD level %ld", number);
    level = (int)number;
    Py_RETURN_NONE;
}

static int64_t call_back(const gw_arg *a) {
    PyObject **slot = a->data;
    *slot = PyObject_CallNoArgs(*slot);
    return 0;
}

/* Calls Python in the floating-point mode that kernels get. */
static PyObject *call_exactly(PyObject *module, PyObject *function) {
    (void)module;
    gw_run(call_back, &(gw_arg){.data = &function});
    return function;
}

/* Bytes that hold anything, in huge pages where the system gives them on request. */
static PyObject *blank(PyObject *module, PyObject *wanted) {
    (void)module;
    const Py_ssize_t size = PyLong_AsSsize_t(wanted);
    PyObject *bytes = size == -1 && PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(NULL, size);
#if defined(MADV_HUGEPAGE)
    /* From the start of the page, so that a mapping stays in one piece and can still grow. */
    const uintptr_t data = bytes ? (uintptr_t)PyBytes_AsString(bytes) : 0;
    const uintptr_t lead = data % (uintptr_t)sysconf(_SC_PAGESIZE);
    if (bytes) madvise((void *)(data - lead), lead + (size_t)size, MADV_HUGEPAGE);
#endif
    return bytes;
}

static PyMethodDef functions[] = {{"blank", blank, METH_O, NULL},
                                  {"use_level", use_level, METH_O, NULL},
                                  {"call_exactly", call_exactly, METH_O, NULL},
                                  {NULL, NULL, 0, NULL}};

static PyMethodDef kernel_functions[] = {
#define X(name, arguments) {#name, (PyCFunction)(void (*)(void))call, METH_FASTCALL, NULL},
#include "kernels.def"
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_gradwire_native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__gradwire_native(void) {
    gw_fill_tables();
    level = gw_best_level();
    PyObject *module = PyModule_Create(&definition);
    int failed = !module || PyModule_AddIntConstant(module, "BEST_LEVEL", level);
#if defined(Py_GIL_DISABLED)
    failed = failed || PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    for (size_t k = 0; !failed && k < gw_kernel_count; k++) {
        PyObject *index = PyLong_FromSize_t(k);
        PyObject *function = index ? PyCFunction_New(kernel_functions + k, index) : NULL;
        failed = PyModule_AddObjectRef(module, gw_kernels[k].name, function);
        Py_XDECREF(index);
        Py_XDECREF(function);
    }
    if (failed) Py_CLEAR(module);
    return module;
}
