; Built-in functions for Python, on its stable ABI. glue.py says what each does. They trust their callers' arguments.

; The end of an object's header, and NumPy's fields: the data, rank, shape, strides, base, element type and flags.
%Array = type { [$bytes_before_type x i8], ptr, ptr, i32, ptr, ptr, ptr, ptr, i32 }
; A name, a function, its convention (128 is METH_FASTCALL) and a docstring.
%PyMethodDef = type { ptr, ptr, i32, ptr }

@name = private constant [5 x i8] c"glue\00"
@address_to_read = global %PyMethodDef { ptr @name, ptr @to_read, i32 128, ptr null }
@address_to_write = global %PyMethodDef { ptr @name, ptr @to_write, i32 128, ptr null }
@step = global %PyMethodDef { ptr @name, ptr @call_step, i32 128, ptr null }

define internal ptr @to_read(ptr %ndarray, ptr %arguments, i64 %count) nounwind {
  %address = call ptr @address(ptr %ndarray, ptr %arguments, i32 $dense)
  ret ptr %address
}

define internal ptr @to_write(ptr %ndarray, ptr %arguments, i64 %count) nounwind {
  %address = call ptr @address(ptr %ndarray, ptr %arguments, i32 $writable_dense)
  ret ptr %address
}

define internal ptr @address(ptr %ndarray, ptr %arguments, i32 %wanted_flags) nounwind {
entry:
  %pair = load [2 x ptr], ptr %arguments
  %value = extractvalue [2 x ptr] %pair, 0
  %wanted_dtype = extractvalue [2 x ptr] %pair, 1
  %type_field = getelementptr %Array, ptr %value, i32 0, i32 1
  %type = load ptr, ptr %type_field
  %is_array = icmp eq ptr %type, %ndarray
  br i1 %is_array, label %look, label %done

look:
  %array = load %Array, ptr %value
  %data = extractvalue %Array %array, 2
  %dtype = extractvalue %Array %array, 7
  %flags = extractvalue %Array %array, 8
  %found_flags = and i32 %flags, %wanted_flags
  %has_flags = icmp eq i32 %found_flags, %wanted_flags
  %has_dtype = icmp eq ptr %dtype, %wanted_dtype
  %is_ready = and i1 %has_flags, %has_dtype
  %data_if_ready = select i1 %is_ready, ptr %data, ptr null
  br label %done

done:
  %address = phi ptr [null, %entry], [%data_if_ready, %look]
  %number = call ptr @PyLong_FromVoidPtr(ptr %address)
  ret ptr %number
}

define internal ptr @call_step(ptr %function_number, ptr %arguments, i64 %count) nounwind {
  %function = call ptr @PyLong_AsVoidPtr(ptr %function_number)
  %bytes = load ptr, ptr %arguments
  %slots = call ptr @PyBytes_AsString(ptr %bytes)
  %prepared = call ptr @pointer(ptr %arguments, i32 1)
  %workspace = call ptr @pointer(ptr %arguments, i32 2)
  %pool = call ptr @pointer(ptr %arguments, i32 3)
  %error = call ptr @PyErr_Occurred()
  %is_sound = icmp eq ptr %error, null
  br i1 %is_sound, label %run, label %raise

run:
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 %function(ptr %slots, ptr %prepared, ptr %workspace, ptr %pool)
  call void @PyEval_RestoreThread(ptr %thread)
  %wide = sext i32 %status to i64
  %number = call ptr @PyLong_FromLong(i64 %wide)
  ret ptr %number

raise:
  ret ptr null
}

; From a number, or None.
define internal ptr @pointer(ptr %arguments, i32 %index) nounwind {
  %place = getelementptr ptr, ptr %arguments, i32 %index
  %value = load ptr, ptr %place
  %is_none = icmp eq ptr %value, @_Py_NoneStruct
  br i1 %is_none, label %none, label %number

number:
  %pointer = call ptr @PyLong_AsVoidPtr(ptr %value)
  ret ptr %pointer

none:
  ret ptr null
}

@_Py_NoneStruct = external global i8
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyErr_Occurred()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLong(i64)
declare ptr @PyLong_FromVoidPtr(ptr)
