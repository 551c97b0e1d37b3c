//! PMIx's typed values as Rust data, and their translation to and from C.

#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::{CStr, CString, c_char};
use std::{array, ptr, slice};

use siphasher::sip::SipHasher13;
use tagweave_common::PeerId;
use tagweave_pmix_sys as sys;

/// PMIx's name for a process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Proc {
    pub namespace: CString,
    pub rank: u32,
}

/// A value of one of the types that tagweave exchanges with PMIx.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Value {
    /// No value, or one of another type.
    #[default]
    Undefined,
    Flag(bool),
    U16(u16),
    U32(u32),
    Size(usize),
    Rank(u32),
    Text(CString),
    Bytes(Vec<u8>),
    Proc(Proc),
    Procs(Vec<Proc>),
    Infos(Vec<Info>),
}

/// A value with a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Info {
    pub key: CString,
    pub value: Value,
    flags: u32,
}

impl Info {
    pub fn new(key: &CStr, value: Value) -> Self {
        Self { key: key.into(), value, flags: 0 }
    }

    /// A directive that is switched on.
    pub fn flag(key: &CStr) -> Self {
        Self::new(key, Value::Flag(true))
    }

    /// A directive that picks one among the values stored under a key.
    pub fn qualifier(key: &CStr, value: Value) -> Self {
        Self { flags: sys::PMIX_INFO_QUALIFIER, ..Self::new(key, value) }
    }
}

impl Proc {
    /// Its name in the rest of tagweave.
    pub fn peer(&self) -> PeerId {
        PeerId { job: SipHasher13::new().hash(self.namespace.to_bytes()) as u32, index: self.rank }
    }
}

/// `text` up to its first zero byte, which is all that C would read of it.
pub(crate) fn c_string(text: impl AsRef<[u8]>) -> CString {
    let start = text.as_ref().split(|&byte| byte == 0).next().unwrap_or_default();
    CString::new(start).expect("it ends before any zero byte")
}

impl Value {
    pub fn text(text: impl AsRef<[u8]>) -> Self {
        Self::Text(c_string(text))
    }

    /// The value as a number. Launchers disagree on the widths.
    pub fn number(&self) -> Option<usize> {
        match *self {
            Self::U16(number) => Some(number.into()),
            Self::U32(number) | Self::Rank(number) => Some(number as usize),
            Self::Size(number) => Some(number),
            _ => None,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) => text.to_str().ok(),
            _ => None,
        }
    }

    /// The value under `key` in a list, however deeply the list is nested.
    pub fn find(&self, key: &CStr) -> Option<&Value> {
        let Self::Infos(infos) = self else { return None };
        infos.iter().find_map(|info| {
            if *info.key == *key { Some(&info.value) } else { info.value.find(key) }
        })
    }

    /// Copies a value from C.
    ///
    /// # Safety
    /// `raw` holds what its type says.
    pub unsafe fn read(raw: &sys::pmix_value_t) -> Self {
        let data = &raw.data;
        // SAFETY: the type names the union's member, whose pointers are valid or null.
        unsafe {
            match u32::from(raw.type_) {
                sys::PMIX_BOOL => Self::Flag(data.byte != 0),
                sys::PMIX_UINT16 => Self::U16(data.uint16),
                sys::PMIX_UINT32 => Self::U32(data.uint32),
                sys::PMIX_SIZE => Self::Size(data.size),
                sys::PMIX_UINT64 => Self::Size(data.uint64 as usize),
                sys::PMIX_PROC_RANK => Self::Rank(data.rank),
                sys::PMIX_STRING => Self::Text(read_text(data.string)),
                sys::PMIX_BYTE_OBJECT => {
                    Self::Bytes(elements(data.bo.bytes.cast::<u8>(), data.bo.size).to_vec())
                }
                sys::PMIX_PROC => {
                    data.proc_.as_ref().map(|raw| Self::Proc(raw.into())).unwrap_or_default()
                }
                sys::PMIX_DATA_ARRAY => match data.darray.as_ref() {
                    Some(list) if u32::from(list.type_) == sys::PMIX_INFO => {
                        Self::read_infos(list.array.cast(), list.size)
                    }
                    Some(list) if u32::from(list.type_) == sys::PMIX_PROC => {
                        Self::read_procs(list.array.cast(), list.size)
                    }
                    _ => Self::Undefined,
                },
                _ => Self::Undefined,
            }
        }
    }

    /// # Safety
    /// `first` is null or points to `len` valid elements.
    pub unsafe fn read_infos(first: *const sys::pmix_info_t, len: usize) -> Self {
        // SAFETY: the caller vouches for the elements and so for their values.
        unsafe {
            let read =
                |raw: &sys::pmix_info_t| Info::new(&from_field(&raw.key), Self::read(&raw.value));
            Self::Infos(elements(first, len).iter().map(read).collect())
        }
    }

    /// # Safety
    /// `first` is null or points to `len` elements.
    pub unsafe fn read_procs(first: *const sys::pmix_proc_t, len: usize) -> Self {
        // SAFETY: the caller vouches for the elements.
        Self::Procs(unsafe { elements(first, len) }.iter().map(Proc::from).collect())
    }
}

/// # Safety
/// `first` is null or points to `len` elements that live for `'a`.
pub(crate) unsafe fn elements<'a, T>(first: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller vouches for any pointer that is not null.
    if first.is_null() { &[] } else { unsafe { slice::from_raw_parts(first, len) } }
}

/// # Safety
/// `list` is null, or ends with a null pointer and lives for `'a`.
pub(crate) unsafe fn until_null<'a>(list: *const *mut c_char) -> &'a [*mut c_char] {
    // SAFETY: no element past the null one is read.
    unsafe {
        let len =
            (0..).take_while(|&index| !list.is_null() && !(*list.add(index)).is_null()).count();
        elements(list, len)
    }
}

/// # Safety
/// `text` is null or a C string.
pub(crate) unsafe fn read_text(text: *const c_char) -> CString {
    // SAFETY: the caller vouches for any pointer that is not null.
    if text.is_null() { CString::default() } else { unsafe { CStr::from_ptr(text) }.into() }
}

impl From<&sys::pmix_proc_t> for Proc {
    fn from(raw: &sys::pmix_proc_t) -> Self {
        Self { namespace: from_field(&raw.nspace), rank: raw.rank }
    }
}

impl From<&Proc> for sys::pmix_proc_t {
    fn from(proc: &Proc) -> Self {
        Self { nspace: to_field(&proc.namespace), rank: proc.rank }
    }
}

fn from_field(field: &[c_char]) -> CString {
    c_string(field.iter().take_while(|&&c| c != 0).map(|&c| c as u8).collect::<Vec<_>>())
}

fn to_field<const N: usize>(text: &CStr) -> [c_char; N] {
    let bytes = &text.to_bytes()[..text.count_bytes().min(N - 1)];
    array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as c_char))
}

/// Owns the C form of a call's arguments. Its pointers are valid until it is dropped.
#[derive(Default)]
pub(crate) struct Arena(Vec<Box<dyn Any>>);

// SAFETY: it holds vectors of plain C data that point only at each other.
unsafe impl Send for Arena {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl Sync for Arena {}

impl Arena {
    pub fn text(&mut self, text: &CStr) -> *mut c_char {
        self.keep(text.to_bytes_with_nul().to_vec()).cast()
    }

    /// A list of strings that ends with a null pointer.
    pub fn texts(&mut self, texts: impl Iterator<Item = CString>) -> *mut *mut c_char {
        let list = texts.map(|text| self.text(&text)).chain([ptr::null_mut()]).collect();
        self.keep(list)
    }

    pub fn procs(&mut self, procs: &[Proc]) -> *mut sys::pmix_proc_t {
        self.keep(procs.iter().map(Into::into).collect())
    }

    pub fn infos(&mut self, infos: &[Info]) -> *mut sys::pmix_info_t {
        let lower = |info: &Info| sys::pmix_info_t {
            key: to_field(&info.key),
            flags: info.flags,
            value: self.lower(&info.value),
        };
        let raw = infos.iter().map(lower).collect();
        self.keep_values(raw, |info| &info.value)
    }

    pub fn query(&mut self, key: &CStr, qualifiers: &[Info]) -> *mut sys::pmix_query_t {
        let query = sys::pmix_query_t {
            keys: self.texts([key.into()].into_iter()),
            qualifiers: self.infos(qualifiers),
            nqual: qualifiers.len(),
        };
        self.keep(vec![query])
    }

    pub fn value(&mut self, value: &Value) -> *mut sys::pmix_value_t {
        let raw = vec![self.lower(value)];
        self.keep_values(raw, |value| value)
    }

    fn lower(&mut self, value: &Value) -> sys::pmix_value_t {
        use sys::pmix_value__bindgen_ty_1 as Data;
        let (kind, data) = match value {
            Value::Undefined => return sys::pmix_value_t::default(),
            &Value::Flag(flag) => (sys::PMIX_BOOL, Data { flag }),
            &Value::U16(uint16) => (sys::PMIX_UINT16, Data { uint16 }),
            &Value::U32(uint32) => (sys::PMIX_UINT32, Data { uint32 }),
            &Value::Size(size) => (sys::PMIX_SIZE, Data { size }),
            &Value::Rank(rank) => (sys::PMIX_PROC_RANK, Data { rank }),
            Value::Text(text) => (sys::PMIX_STRING, Data { string: self.text(text) }),
            Value::Bytes(bytes) => (sys::PMIX_BYTE_OBJECT, Data { bo: byte_object(bytes) }),
            Value::Proc(proc) => {
                (sys::PMIX_PROC, Data { proc_: self.procs(slice::from_ref(proc)) })
            }
            Value::Procs(procs) => {
                let first = self.procs(procs);
                (
                    sys::PMIX_DATA_ARRAY,
                    Data { darray: self.array(sys::PMIX_PROC, first, procs.len()) },
                )
            }
            Value::Infos(infos) => {
                let first = self.infos(infos);
                (
                    sys::PMIX_DATA_ARRAY,
                    Data { darray: self.array(sys::PMIX_INFO, first, infos.len()) },
                )
            }
        };
        sys::pmix_value_t { type_: kind as u16, data }
    }

    fn array<T>(&mut self, kind: u32, first: *mut T, size: usize) -> *mut sys::pmix_data_array_t {
        self.keep(vec![sys::pmix_data_array_t { type_: kind as u16, size, array: first.cast() }])
    }

    pub fn keep<T: 'static>(&mut self, mut list: Vec<T>) -> *mut T {
        let first = first_or_null(&mut list);
        self.0.push(Box::new(list));
        first
    }

    fn keep_values<T: 'static>(
        &mut self,
        mut list: Vec<T>,
        value: fn(&T) -> &sys::pmix_value_t,
    ) -> *mut T {
        let first = first_or_null(&mut list);
        self.0.push(Box::new(Values { list, value }));
        first
    }
}

/// PMIx takes an empty list as a null pointer: it reads the first element of any other.
fn first_or_null<T>(list: &mut Vec<T>) -> *mut T {
    if list.is_empty() { ptr::null_mut() } else { list.as_mut_ptr() }
}

/// A list whose values own their byte objects. PMIx may take one over, which it shows by
/// clearing the pointer, and then frees it itself: so they come from `malloc`.
struct Values<T> {
    list: Vec<T>,
    value: fn(&T) -> &sys::pmix_value_t,
}

impl<T> Drop for Values<T> {
    fn drop(&mut self) {
        for value in self.list.iter().map(self.value) {
            if u32::from(value.type_) == sys::PMIX_BYTE_OBJECT {
                // SAFETY: the pointer is from `byte_object` and still this list's, or null.
                unsafe { libc::free(value.data.bo.bytes.cast()) };
            }
        }
    }
}

fn byte_object(bytes: &[u8]) -> sys::pmix_byte_object_t {
    // SAFETY: the new block has room for the bytes.
    unsafe {
        let copy = libc::malloc(bytes.len().max(1)).cast::<u8>();
        assert!(!copy.is_null(), "there is no memory for {} bytes", bytes.len());
        copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        sys::pmix_byte_object_t { bytes: copy.cast(), size: bytes.len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_values_survive_the_trip_through_c() {
        let proc = Proc { namespace: c"job".into(), rank: 7 };
        let inner = [
            Value::Flag(true),
            Value::U16(1),
            Value::U32(2),
            Value::Rank(3),
            Value::text("four"),
            Value::Bytes(vec![0, 5]),
            Value::Bytes(Vec::new()),
            Value::Proc(proc.clone()),
            Value::Procs(vec![proc.clone(), proc]),
        ];
        let mut infos: Vec<_> = inner.into_iter().map(|value| Info::new(c"other", value)).collect();
        infos.push(Info::new(c"wanted", Value::Size(6)));
        let value = Value::Infos(vec![Info::new(c"list", Value::Infos(infos))]);

        let mut arena = Arena::default();
        // SAFETY: the arena is alive.
        let copy = unsafe { Value::read(&*arena.value(&value)) };
        assert_eq!(copy, value);
        assert_eq!(copy.find(c"wanted"), Some(&Value::Size(6)));
    }
}
