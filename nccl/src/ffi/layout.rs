//! Testing that a kernel's argument is laid out in Rust as it is in CUDA. The emulator's models read
//! the same bytes, so every test of a kernel's results checks theirs.

/// The name, offset and size of each field of `struct name` in `source`.
pub(crate) fn fields<'s>(source: &'s str, name: &str) -> Vec<(&'s str, usize, usize)> {
    let (_, body) = source.split_once(&format!("struct {name} {{\n")).unwrap();
    let lines = body
        .lines()
        .map(str::trim)
        .filter(|line| !line.starts_with("//"));
    let (mut fields, mut end) = (Vec::new(), 0_usize);
    for line in lines.take_while(|line| !matches!(*line, "" | "};")) {
        let (data_type, field) = line.trim_end_matches(';').rsplit_once(' ').unwrap();
        let size = match data_type {
            "unsigned" | "float" | "Type" => 4,
            "size_t" => 8,
            _ if data_type.ends_with('*') => 8,
            _ => self::fields(source, data_type)
                .last()
                .map(|(_, at, size)| at + size)
                .unwrap(),
        };
        let (field, len) = field.split_once('[').map_or((field, 1), |(field, len)| {
            let (_, rest) = source.split_once(&len.replace(']', " = ")).unwrap();
            (field, rest.split_once(';').unwrap().0.parse().unwrap())
        });
        end = end.next_multiple_of(size.min(8));
        fields.push((field, end, size * len));
        end += size * len;
    }
    fields
}

macro_rules! assert_layout {
    ($source:expr, $name:ident { $($field:ident),* }) => {{
        fn size<T>(_: fn(&$name) -> &T) -> usize {
            size_of::<T>()
        }
        let _names_every_field = |$name { $($field: _),* }| ();
        let ours = [$((stringify!($field), std::mem::offset_of!($name, $field), size(|all| &all.$field))),*];
        assert_eq!($crate::ffi::layout::fields($source, stringify!($name)), ours);
    }};
}
pub(crate) use assert_layout;
