# A project of its own, against the installed package. Give site-packages as CMAKE_PREFIX_PATH.
cmake_minimum_required(VERSION 3.25)
project(train_and_generate LANGUAGES CXX)

find_package(onefit 0.1 REQUIRED)
add_executable(train_and_generate train_and_generate.cpp)
target_link_libraries(train_and_generate PRIVATE onefit::onefit)
