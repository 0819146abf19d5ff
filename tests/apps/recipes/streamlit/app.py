import streamlit as st

st.write(f"Hello, {st.context.headers['X-Ppce-User']}")
