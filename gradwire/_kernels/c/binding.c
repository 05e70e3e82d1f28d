/* The Python module. One function serves every kernel: it converts the arguments as the kernel's
 * table entry says, and runs the kernel at the chosen level.
 */
#include <Python.h>
#include <stdlib.h>

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "dispatch.h"
#include "source_checksum.h" /* written by the build */
#include "tables.h"

/* Work on fewer bytes than this is over before another thread could take the GIL. */
enum { RELEASE_BYTES = 32768 };

/* The only state that changes after import, so nothing here needs the GIL. */
static _Atomic int level;

/* For each kernel, its Python function and the named tuple that it returns, if any. */
typedef struct {
    PyMethodDef method;
    PyTypeObject *result_type;
} binding;

static binding *bindings;

/* Puts positional and keyword arguments in the order of the parameters. */
static bool order_arguments(const gw_kernel *kernel, PyObject *const *given, size_t positional,
                            PyObject *keywords, PyObject **ordered) {
    const size_t named = keywords ? (size_t)PyTuple_Size(keywords) : 0;
    if (positional + named != kernel->parameter_count) {
        PyErr_Format(PyExc_TypeError, "%s takes %zu arguments, not %zu", kernel->name,
                     kernel->parameter_count, positional + named);
        return false;
    }
    for (size_t k = 0; k < positional; k++) ordered[k] = given[k];
    for (size_t k = positional; k < kernel->parameter_count; k++) {
        const char *name = kernel->parameters[k].name;
        size_t at = 0;
        while (at < named && PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, at), name))
            at++;
        if (at == named) {
            PyErr_Format(PyExc_TypeError, "%s needs the argument `%s`", kernel->name, name);
            return false;
        }
        ordered[k] = given[positional + at];
    }
    return true;
}

static bool scalar_from_python(gw_kind kind, PyObject *given, gw_arg *arg) {
    if (kind == GW_FLOAT) return (arg->f = PyFloat_AsDouble(given)) != -1 || !PyErr_Occurred();
    arg->i =
        kind == GW_BOOL ? (uint64_t)PyObject_IsTrue(given) : PyLong_AsUnsignedLongLongMask(given);
    return arg->i != (uint64_t)-1 || !PyErr_Occurred();
}

static PyObject *scalar_to_python(gw_kind kind, gw_scalar value) {
    return kind == GW_SIGNED     ? PyLong_FromLongLong((int64_t)value.i)
           : kind == GW_UNSIGNED ? PyLong_FromUnsignedLongLong(value.i)
           : kind == GW_FLOAT    ? PyFloat_FromDouble(value.f)
                                 : PyBool_FromLong((long)value.i);
}

static PyObject *results_to_python(const gw_kernel *kernel, PyTypeObject *type,
                                   const gw_scalar *results) {
    if (!kernel->result_count) Py_RETURN_NONE;
    if (!type) return scalar_to_python(kernel->results->kind, *results);
    PyObject *tuple = PyStructSequence_New(type);
    for (size_t k = 0; tuple && k < kernel->result_count; k++) {
        PyObject *value = scalar_to_python(kernel->results[k].kind, results[k]);
        PyStructSequence_SetItem(tuple, (Py_ssize_t)k, value);
        if (!value) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *call_kernel(PyObject *self, PyObject *const *given, Py_ssize_t positional,
                             PyObject *keywords) {
    const size_t index = PyLong_AsSize_t(self);
    const gw_kernel *kernel = gw_kernels(level) + index;
    PyObject *ordered[GW_MAX_ARGS], *result = NULL;
    if (keywords || (size_t)positional != kernel->parameter_count) {
        if (!order_arguments(kernel, given, (size_t)positional, keywords, ordered)) return NULL;
        given = ordered;
    }
    gw_arg args[GW_MAX_ARGS];
    Py_buffer views[GW_MAX_ARGS];
    Py_ssize_t held = 0, bytes = 0;
    for (size_t k = 0; k < kernel->parameter_count; k++) {
        const gw_kind kind = kernel->parameters[k].kind;
        if (kind > GW_WRITE) {
            if (!scalar_from_python(kind, given[k], args + k)) goto done;
            continue;
        }
        Py_buffer *view = views + held;
        if (PyObject_GetBuffer(given[k], view, kind == GW_WRITE ? PyBUF_WRITABLE : PyBUF_SIMPLE))
            goto done;
        held++;
        args[k].data = view->buf;
        args[k].n = (size_t)view->len;
        args[k].item = (size_t)view->itemsize;
        bytes += view->len;
    }
    const gw_field *wrong = gw_check_items(kernel, args);
    if (wrong) {
        PyErr_Format(PyExc_ValueError, "`%s` of %s cannot have items of %zu bytes here",
                     wrong->name, kernel->name, args[wrong - kernel->parameters].item);
        goto done;
    }
    gw_scalar results[GW_MAX_RESULTS];
    PyThreadState *thread = bytes >= RELEASE_BYTES ? PyEval_SaveThread() : NULL;
    const int status = gw_run(kernel->call, args, results);
    if (thread) PyEval_RestoreThread(thread);
    result = status ? PyErr_Format(PyExc_ValueError, "the arguments of %s do not fit together",
                                   kernel->name)
                    : results_to_python(kernel, bindings[index].result_type, results);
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

static int call_back(const gw_arg *args, gw_scalar *results) {
    (void)results;
    PyObject **slot = args->data;
    *slot = PyObject_CallNoArgs(*slot);
    return 0;
}

/* Calls Python in the floating-point mode that kernels get. */
static PyObject *call_exactly(PyObject *module, PyObject *function) {
    (void)module;
    gw_run(call_back, &(gw_arg){.data = &function}, NULL);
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

/* For a new array that is about to be filled. One call for all of its pages takes half as long as a
 * fault for each. It is only a hint, which an older system ignores. */
static PyObject *populate(PyObject *module, PyObject *array) {
    (void)module;
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)) return NULL;
#if defined(MADV_POPULATE_WRITE)
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), at = (uintptr_t)view.buf;
    const uintptr_t start = (at + page - 1) / page * page, end = (at + view.len) / page * page;
    /* The allocator's own pages are there already, and a walk over them would be wasted. */
    unsigned char present = 1;
    if (start < end) mincore((void *)(end - page), page, &present);
    if (!(present & 1)) {
        PyThreadState *saved = PyEval_SaveThread();
        madvise((void *)start, end - start, MADV_POPULATE_WRITE);
        PyEval_RestoreThread(saved);
    }
#endif
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"blank", blank, METH_O, NULL},
                                  {"populate", populate, METH_O, NULL},
                                  {"use_level", use_level, METH_O, NULL},
                                  {"call_exactly", call_exactly, METH_O, NULL},
                                  {NULL, NULL, 0, NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_gradwire_native", .m_size = -1,
                                 .m_methods = functions};

/* Kernels that return the same struct share its type, which the module keeps alive. */
static PyTypeObject *result_type_of(PyObject *module, const gw_kernel *kernel) {
    const char *name = strchr(kernel->result_type, '.') + 1;
    PyObject *known = PyDict_GetItemString(PyModule_GetDict(module), name);
    if (known) return (PyTypeObject *)known;
    PyStructSequence_Field fields[GW_MAX_RESULTS + 1] = {{NULL, NULL}};
    for (size_t k = 0; k < kernel->result_count; k++) fields[k].name = kernel->results[k].name;
    PyStructSequence_Desc description = {kernel->result_type, NULL, fields,
                                         (int)kernel->result_count};
    PyTypeObject *type = PyStructSequence_NewType(&description);
    return PyModule_AddObjectRef(module, name, (PyObject *)type) ? NULL : type;
}

static bool add_kernels(PyObject *module) {
    const gw_kernel *kernels = gw_kernels(0);
    size_t count = 0;
    while (kernels[count].name) count++;
    if (!(bindings = calloc(count, sizeof *bindings))) return PyErr_NoMemory();
    for (size_t k = 0; k < count; k++) {
        binding *bound = bindings + k;
        if (kernels[k].result_type && !(bound->result_type = result_type_of(module, kernels + k)))
            return false;
        bound->method = (PyMethodDef){kernels[k].name, (PyCFunction)(void (*)(void))call_kernel,
                                      METH_FASTCALL | METH_KEYWORDS, NULL};
        PyObject *index = PyLong_FromSize_t(k);
        PyObject *function = index ? PyCFunction_New(&bound->method, index) : NULL;
        const int failed = PyModule_AddObjectRef(module, kernels[k].name, function);
        Py_XDECREF(index);
        Py_XDECREF(function);
        if (failed) return false;
    }
    return true;
}

PyMODINIT_FUNC PyInit__gradwire_native(void) {
    gw_fill_tables();
    level = gw_best_level();
    PyObject *module = PyModule_Create(&definition);
    int failed = !module || PyModule_AddIntConstant(module, "BEST_LEVEL", level) ||
                 PyModule_AddIntConstant(module, "SOURCE_CHECKSUM", GW_SOURCE_CHECKSUM);
#if defined(Py_GIL_DISABLED)
    failed = failed || PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    for (const gw_constant *constant = gw_constants_portable; !failed && constant->name; constant++)
        failed = PyModule_AddIntConstant(module, constant->name, (long)constant->value);
    if (failed || !add_kernels(module)) Py_CLEAR(module);
    return module;
}
